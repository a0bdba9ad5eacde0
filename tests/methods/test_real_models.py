"""Quality that only real keys and values can show."""

from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw
from tiny import random_pattern
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import flexdkv
from flexdkv.hf.support import inspect_model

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

    for context in (1, 500):
        exact = log_probabilities(None, context)
        for kv_dtype in ("int8", "fp8"):
            assert 0 < (exact.exp() * (exact - log_probabilities(kv_dtype, context))).sum(-1).mean() < 0.01


def test_a_vision_language_model_reads_a_picture_from_a_smaller_cache(device):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(device)
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((100, 100, 400, 400), "red")
    filler = (Path(__file__).parents[2] / "examples" / "logbook.txt").read_text()[:3600]
    content = [
        {"type": "image"},
        {"type": "text", "text": f"{filler}\n\nWhat colour is the circle in the image?"},
    ]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=prompt + " The circle is", images=[picture], return_tensors="pt").to(device)
    architecture, question = inspect_model(model), 20
    context = {key: value[:, :-question] if value.ndim == 2 else value for key, value in inputs.items()}
    pattern = random_pattern(30, 3, 16, block=64, sink=16, recent=64, keep=0.5)

    for method in (flexdkv.ResidualKV(), pattern):
        cache = flexdkv.prefill(flexdkv.patch(model, method, compile=False), **context)
        assert cache.nbytes < 0.8 * architecture.dense_bytes(cache.get_seq_length(), 4)
        answer = model.generate(
            inputs.input_ids, attention_mask=inputs.attention_mask, cache=cache, max_new_tokens=3
        )
        assert "red" in processor.decode(answer[0, -3:]).lower()
