"""Times kvpress at the same share of the cache. It needs an older transformers, so it has its own environment."""

import json
import sys

import torch
from kvpress import KnormPress
from measuring import Stopwatch, peak_memory
from transformers import AutoModelForCausalLM

name, dtype, length, keep, new_tokens = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
model.generation_config.eos_token_id = None
ids, stopwatch, figures = torch.randint(100, 30_000, (1, int(length))), Stopwatch(), {}
# The same count in every head, which kvpress really frees. Its head-wise presses only mask keys.
with KnormPress(compression_ratio=1 - float(keep))(model):
    model.generate(ids[:, :1100], max_new_tokens=3)
    with peak_memory(figures):
        output = model.generate(
            ids, max_new_tokens=int(new_tokens), streamer=stopwatch, return_dict_in_generate=True
        )
held = sum(layer.keys.nbytes + layer.values.nbytes for layer in output.past_key_values.layers)
print(json.dumps(figures | stopwatch.figures() | {"cache_mb": held / 1e6}))
