"""Prints the figures of one `generate` call: one_prompt.py SHAPE METHOD LENGTH

A process of its own, since earlier allocations move a CPU's peak by half. One call, since a long prefill is slow.
"""

import json
import sys
from contextlib import nullcontext

from contenders import cache_bytes
from measuring import Stopwatch, peak_memory, synchronised
from shapes import NEW_TOKENS, ON_GPU, load, pattern_of, prompt
from torch.nn.attention import SDPBackend, sdpa_kernel

import flexdkv
from flexdkv.methods.named import NAMED

shape, method, length = sys.argv[1], sys.argv[2], int(sys.argv[3])
model, stopwatch, figures = load(shape), Stopwatch(), {}
if method != "stock":
    arguments = NAMED[method] | ({"keep": 0.25} if method == "freq-depth-kv" else {})
    flexdkv.patch(model, **arguments | {"pattern": arguments["pattern"] or pattern_of(model)})
# The fastest dense prefill, for the stock model too.
with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], True) if ON_GPU else nullcontext():
    # Compiles, and reads the weights for their identity: each happens once.
    model.generate(
        prompt(min(length, 8192 if ON_GPU else 1100)), max_new_tokens=3, return_dict_in_generate=True
    )
    options = {"max_new_tokens": NEW_TOKENS, "streamer": stopwatch, "return_dict_in_generate": True}
    with peak_memory(figures):
        output = synchronised(model.generate)(prompt(length), **options)
print(json.dumps(figures | stopwatch.figures() | {"cache_mb": cache_bytes(output.cache) / 1e6}))
