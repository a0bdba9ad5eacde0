"""Quality that only real keys and values can show."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import flexdkv
from flexdkv.pattern.sources import shipped_pattern

pytestmark = pytest.mark.real_model


@torch.no_grad()
def test_eight_bit_caches_stay_near_the_same_pattern_in_full_precision(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = AutoTokenizer.from_pretrained(name)(" ".join(text.split()), return_tensors="pt").input_ids.to(
        device
    )

    def log_probabilities(kv_dtype, context):
        flexdkv.patch(model, kv_dtype=kv_dtype, compile=False)
        return model(
            ids[:, context : context + 100], cache=flexdkv.prefill(model, ids[:, :context])
        ).logits.log_softmax(-1)

    # A short prompt shows little of the range that later tokens reach.
    for context, formats in ((1, ["int8"]), (16, ["int8", "fp8"]), (500, ["int8", "fp8"])):
        exact = log_probabilities(None, context)
        for kv_dtype in formats:
            assert 0 < (exact.exp() * (exact - log_probabilities(kv_dtype, context))).sum(-1).mean() < 0.01


def test_a_vision_language_model_reads_a_photograph_from_a_smaller_cache(device):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16).to(device)
    processor = AutoProcessor.from_pretrained(name, size={"longest_edge": 1536})
    photograph = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    content = [{"type": "image"}, {"type": "text", "text": "What is behind the person?"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[photograph], return_tensors="pt").to(device)
    context = {key: value[:, :-10] if value.ndim == 2 else value for key, value in inputs.items()}
    # The text decoder descends from SmolLM2-135M. Narrower bins let its pattern prune so short a prompt.
    pattern = replace(shipped_pattern("SmolLM2-135M-Instruct"), block=8, sink=8, recent=32).at(0.35, 700)

    for method in (flexdkv.ResidualKV(), pattern):
        cache = flexdkv.prefill(flexdkv.patch(model, method, compile=False), **context)
        assert cache.nbytes < 0.9 * cache.origin.architecture.dense_bytes(cache.get_seq_length(), 2)
        answer = model.generate(
            inputs.input_ids, attention_mask=inputs.attention_mask, cache=cache, max_new_tokens=5
        )
        assert "flag" in processor.decode(answer[0, -5:])
