"""One prefill and one step of the default recipe, and from them the projected time of a whole run.

On CUDA this is the Llama-3.1-8B shape at 128K; on a CPU, a small shape at 2K. Weights are random.
"""

import itertools
import os
import time

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from flexdkv.cli.models import DEFAULT_MODEL
from flexdkv.hf.support import inspect_model
from flexdkv.learning import default, table, text
from flexdkv.learning.documents import Writer
from flexdkv.learning.geometry import blank_pattern
from flexdkv.learning.rankings import HeadAndDistance
from flexdkv.learning.recipe import Workshop
from flexdkv.learning.recording import Recordings
from flexdkv.learning.team import Team
from flexdkv.learning.training import take_step
from flexdkv.learning.wording import HELD_OUT

pytestmark = pytest.mark.real_model  # for its tokenizer, so that questions have a realistic length

ON_GPU = os.environ.get("FLEXDKV_TEST_DEVICE", "cuda" if torch.cuda.is_available() else "cpu") != "cpu"
LENGTH = 131_072 if ON_GPU else 2048
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPE = (4096, 14336, 32, 32, 8) if ON_GPU else (512, 1536, 4, 8, 2)
VOCABULARY = 128_256 if ON_GPU else 49_152


@pytest.fixture(scope="module")
def recipe():
    config = LlamaConfig(
        **dict(zip(SIZES, SHAPE, strict=True)), vocab_size=VOCABULARY, max_position_embeddings=LENGTH
    )
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    blank, writer = (
        blank_pattern(inspect_model(model), LENGTH),
        Writer(AutoTokenizer.from_pretrained(DEFAULT_MODEL)),
    )
    shop = Workshop(model, writer, blank, LENGTH, Recordings(model, 0), Team(), 0, lambda *report: None)
    steps = default.STEPS_PER_DOCUMENT * default.default_documents(blank.bins)
    return default.DefaultRecipe(shop, text.training_texts(), HeadAndDistance, 1, steps, 1)


def seconds(work):
    start = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def prefill(recipe):
    recipe.shop.recordings.clear()
    recipe.shop.recordings[recipe.documents[0].ids]


def test_prefill(benchmark, recipe):
    benchmark.pedantic(seconds, [lambda: prefill(recipe)], rounds=2, warmup_rounds=1)
    assert recipe.shop.recordings[recipe.documents[0].ids].context[0][0].shape[2] == LENGTH


def test_step_and_projected_run(benchmark, recipe):
    shop, steps = recipe.shop, itertools.count(recipe.steps // 2)
    prefill(recipe)
    one_prefill, before = seconds(lambda: prefill(recipe)), recipe.pattern().scores
    benchmark.pedantic(
        seconds, [lambda: take_step(recipe, shop.team, next(steps))], rounds=10, warmup_rounds=2
    )
    assert not torch.equal(recipe.pattern().scores, before)

    shop.recordings.clear()
    budgets = table.budgets(recipe.pattern())
    samples = table.draw_samples(
        shop.model, shop.writer, shop.blank, text.held_out_text(), HELD_OUT, LENGTH, shop.rng()
    )
    one_table_document = one_prefill + seconds(lambda: table.measure(samples, shop.blank, budgets))
    # The worst case: no context stays in memory, so every visit to one is a prefill.
    learning = recipe.steps * (benchmark.stats["mean"] + one_prefill / default.STEPS_PER_VISIT)
    benchmark.extra_info["projected_minutes"] = (learning + table.DOCUMENTS * one_table_document) / 60
    if ON_GPU:
        benchmark.extra_info["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    print(benchmark.extra_info)
