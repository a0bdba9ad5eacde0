"""What `patch` changes, what it refuses, and what it leaves alone."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
from reference import assert_close, assert_generates
from tiny import random_ids, random_pattern, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

import flexdkv
from flexdkv import Pattern
from flexdkv.architecture import Architecture
from flexdkv.engine.compile import _warn_uncompiled, can_compile


def snapshot(model):
    attributes = {
        name: {key: id(value) for key, value in vars(module).items()}
        for name, module in model.named_modules()
    }
    return attributes, model.config.to_dict(), len(model._forward_pre_hooks)


@pytest.mark.parametrize("method", [random_pattern(), flexdkv.StructKV(pivot=0)])
def test_unpatch_restores_the_model_exactly(method):
    model, ids = tiny_model(), random_ids(300)
    expected, before = model.generate(ids, max_new_tokens=5), snapshot(model)
    assert flexdkv.patch(flexdkv.patch(model, random_pattern(seed=1), compile=False), method) is model
    flexdkv.unpatch(flexdkv.unpatch(model))
    assert snapshot(model) == before
    assert torch.equal(model.generate(ids, max_new_tokens=5), expected)


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"pattern": random_pattern(layers=3)}, "3 layers of 2 KV heads"),
        (
            {
                "pattern": Pattern(
                    torch.ones(2, 2, 1), architecture=Architecture("qwen2", 4, 2, 16, (None, None))
                )
            },
            "for qwen2",
        ),
        ({"pattern": random_pattern(), "keep": 0.001}, "too small"),
        ({"pattern": random_pattern(), "keep": 1.5}, "at most 1"),
        ({"pattern": random_pattern(), "kv_dtype": "int3"}, "kv_dtype"),
        ({"pattern": flexdkv.ResidualKV(), "keep": 0.5}, "no budget"),
        ({"pattern": flexdkv.StructKV}, "StructKV()"),
        ({}, "pass tokenizer="),
    ],
)
def test_a_refused_patch_leaves_the_model_as_it_was(make_pair, patched, arguments, cause):
    model = make_pair()[0] if patched else tiny_model()
    before = snapshot(model)
    with pytest.raises(ValueError, match=cause):
        flexdkv.patch(model, **arguments)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("gpt2", {}, "self-attention"),
        ("mistral", {"sliding_window": 64}, "nothing to prune"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "attention sinks"),
        ("qwen2", {"layer_types": ["chunked_attention", "full_attention"]}, "chunked_attention"),
    ],
)
def test_an_unsupported_model_is_refused_with_the_reason(family, config, reason):
    if family == "gpt2":
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_layer=2, n_embd=8, n_head=2))
    else:
        model = tiny_model(family, **config)
    before = snapshot(model)
    with pytest.raises(ValueError, match=reason):
        flexdkv.patch(model, random_pattern())
    assert snapshot(model) == before


def test_models_in_one_process_do_not_interfere(make_pair, compiled, device):
    pairs = [make_pair(pattern=random_pattern(seed=seed), seed=seed, compile=compiled) for seed in (0, 1)]
    sibling, ids = LlamaForCausalLM(pairs[0][0].config).to(device).eval(), random_ids(300, device=device)
    caches = [flexdkv.prefill(model, ids[:, :290]) for model, _ in pairs]
    for column in range(290, 293):
        for (model, reference), cache in zip(pairs, caches, strict=True):
            logits = model(ids[:, column : column + 1], cache=cache).logits
            assert_close(logits[0, 0], reference.logits(ids[0], [(0, 290)])[column])
    assert type(sibling(ids).cache).__name__ == "DynamicCache"


def test_a_copy_of_a_patched_model_is_patched_and_its_own(make_pair, device):
    model, reference = make_pair()
    twin = copy.deepcopy(model)
    flexdkv.unpatch(model).lm_head.weight.data.zero_()
    assert_generates(twin, reference, random_ids(300, device=device), [(0, 300)])


def test_a_patched_model_saves_as_a_stock_one(make_pair, tmp_path):
    model = make_pair()[0]
    model.save_pretrained(tmp_path)
    assert "flexdkv" not in (tmp_path / "config.json").read_text()
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight.cpu()
    )


@pytest.mark.parametrize("training", [False, True])
def test_losses_and_gradients_are_the_stock_ones(make_pair, device, training):
    ids, gradients = random_ids(100, 2, device=device), []
    for model in (make_pair()[0], tiny_model(device=device)):
        model.train(training)(ids, labels=ids).loss.backward()
        gradients.append(model.model.layers[0].self_attn.k_proj.weight.grad)
    assert_close(*gradients)


def test_a_gradient_through_the_cache_is_refused(make_pair, device):
    model, ids = make_pair()[0], random_ids(100, device=device)
    with pytest.raises(RuntimeError, match="use_cache=False"):
        model(ids[:, :5], cache=flexdkv.prefill(model, ids)).logits.sum().backward()


def test_autocast(make_pair, device):
    (model, reference), ids = make_pair(initializer_range=0.05), random_ids(300, device=device)
    with torch.autocast(device, torch.bfloat16):
        logits = model(ids[:, 290:], cache=flexdkv.prefill(model, ids[:, :290])).logits[0]
    torch.testing.assert_close(logits.float(), reference.logits(ids[0], [(0, 290)])[290:], atol=0.03, rtol=0)


def test_prefill_needs_a_patched_model_and_a_batch():
    with pytest.raises(ValueError, match="not patched"):
        flexdkv.prefill(tiny_model(), random_ids(5))
    with pytest.raises(ValueError, match=r"\[batch, tokens\]"):
        flexdkv.prefill(flexdkv.patch(tiny_model(), random_pattern(), compile=False), [1, 2, 3])


def test_importing_is_light_and_no_compiler_is_needed_uncompiled():
    program = """
import sys, flexdkv, flexdkv.cli
assert "torch" not in sys.modules
from tiny import *
model = flexdkv.patch(tiny_model(), random_pattern(), compile=False, kv_dtype="int8")
print(model.generate(random_ids(300), max_new_tokens=3).shape[1])
flexdkv.patch(model, random_pattern())
"""
    environment = os.environ | {"CXX": "no-such-compiler", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout == "303\n"
    assert "no C++ compiler was found" in result.stderr.splitlines()[-1]


def test_a_device_without_generated_kernels_says_so_once():
    _warn_uncompiled.cache_clear()
    with pytest.warns(UserWarning, match="runs uncompiled") as caught:
        assert not can_compile(torch.device("mps"), torch.float16)
        assert not can_compile(torch.device("mps"), torch.float16)
    assert len(caught) == 1


def test_a_patched_model_pickles(make_pair, device):
    model, reference = make_pair()
    assert_generates(pickle.loads(pickle.dumps(model)), reference, random_ids(300, device=device), [(0, 300)])


def test_training_mode_returns_a_cache_when_the_stock_model_would(make_pair, device):
    model, ids = make_pair()[0].train(), random_ids(100, device=device)
    assert model(ids).cache.get_seq_length() == 100
    model.gradient_checkpointing_enable()
    output = model(ids, labels=ids, use_cache=True)
    output.loss.backward()
    assert output.cache is None
    with pytest.raises(ValueError, match="dropout"):
        make_pair(attention_dropout=0.1)[0].train()(ids)


def test_a_multimodal_model_that_builds_its_own_masks_is_refused():
    text = tiny_model("gemma3_text", layer_types=["full_attention"] * 2).config
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    with pytest.raises(ValueError, match="text-only class"):
        flexdkv.patch(AutoModelForCausalLM.from_config(config), random_pattern())
