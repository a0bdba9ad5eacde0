"""What other libraries and threads do around a patched model must not change its results."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from peft import LoraConfig, get_peft_model
from reference import assert_close, assert_generates, generate_logits
from tiny import random_ids, random_pattern, tiny_model

import flexdkv
from flexdkv import torch_private

LORA = {
    "task_type": "CAUSAL_LM",
    "target_modules": ["k_proj", "v_proj", "down_proj"],
    "init_lora_weights": False,
}


@pytest.mark.parametrize(
    "method", [flexdkv.KeepAll(), flexdkv.StructKV(pivot=0, at_least=0)], ids=["whole", "shortened"]
)
@pytest.mark.parametrize("chunk", [None, 64])
def test_an_adapter_that_starts_at_a_marker(device, monkeypatch, method, chunk):
    monkeypatch.setattr("flexdkv.engine.prefill.CHUNK_TOKENS", 128)
    model = get_peft_model(
        tiny_model(device=device), LoraConfig(**LORA, alora_invocation_tokens=[0, 0, 3])
    ).eval()
    ids = random_ids(300, device=device)
    ids[0, -40:-37] = torch.tensor([0, 0, 3])
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 1}
    expected = generate_logits(model, **options)[1]
    flexdkv.patch(model, method, compile=False)
    assert_close(generate_logits(model, **options, prefill_chunk_size=chunk)[1], expected)


def test_an_adapter_for_each_row_with_beams(device):
    model = get_peft_model(tiny_model(device=device), LoraConfig(**LORA)).eval()
    options = {
        "input_ids": random_ids(100, 2, device=device),
        "adapter_names": ["__base__", "default"],
        "num_beams": 2,
    }
    expected = generate_logits(model, **options, max_new_tokens=3)[1]
    flexdkv.patch(model, flexdkv.KeepAll(), compile=False)
    assert_close(generate_logits(model, **options, max_new_tokens=3)[1], expected)


def test_a_hook_that_steers_each_token_of_each_sample(device, monkeypatch):
    monkeypatch.setattr("flexdkv.engine.prefill.CHUNK_TOKENS", 128)
    model, ids, steering = (
        tiny_model(device=device),
        random_ids(300, device=device),
        torch.randn(2, 300, 64, device=device),
    )
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, __, out: out + steering[: len(out), : out.shape[1]]
    )
    options = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 1}
    expected = generate_logits(model, ids, **options)[1]
    assert_close(
        generate_logits(flexdkv.patch(model, flexdkv.KeepAll(), compile=False), ids, **options)[1], expected
    )


@pytest.mark.parametrize("steps", ["hook patch unhook", "patch hook unhook", "patch hook", "hook patch hook"])
@pytest.mark.parametrize("unpatched", [False, True])
def test_accelerates_hooks_come_and_go_in_any_order(make_pair, device, steps, unpatched):
    model, reference = make_pair()
    flexdkv.unpatch(model)
    for step in steps.split():
        if step == "patch":
            flexdkv.patch(model, random_pattern(), compile=False)
        for module in model.modules() if step != "patch" else ():
            add_hook_to_module(module, ModelHook()) if step == "hook" else remove_hook_from_module(module)
    if unpatched:
        remove_hook_from_module(flexdkv.unpatch(model), recurse=True)
    assert_generates(model, reference, random_ids(300, device=device), [] if unpatched else [(0, 300)])


def test_a_checkpoint_that_says_use_cache_false(make_pair, device):
    model, reference = make_pair(use_cache=False)
    assert_generates(model, reference, random_ids(300, device=device), [(0, 300)])


def test_other_threads_are_unharmed_while_one_compiles(make_pair, device, monkeypatch):
    (model, reference), stock, ids = (
        make_pair(compile=True),
        tiny_model(device=device),
        random_ids(300, device=device),
    )
    expected, inductor, is_compiling = (
        generate_logits(stock, ids, max_new_tokens=2)[1],
        torch_private.inductor,
        [],
    )

    def unpatched_client():
        is_compiling.append(bool(torch.compiler.is_compiling()))
        assert_close(generate_logits(stock, ids, max_new_tokens=2)[1], expected)

    def compile_beside_a_client(*arguments):
        ThreadPoolExecutor(1).submit(unpatched_client).result()
        return inductor(*arguments)

    def client(number):
        threading.Event().wait(0.3 * number)
        for _ in range(3):
            assert_generates(model, reference, ids, [(0, 300)])

    monkeypatch.setattr(torch_private, "inductor", compile_beside_a_client)
    torch.compiler.reset()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(client, range(4)))
    assert is_compiling
    assert not any(is_compiling)


@torch.no_grad()
def test_steps_follow_a_layers_own_forward_and_tensor_attributes(make_pair, device):
    (model, reference), ids = make_pair(), random_ids(306, device=device)
    flexdkv.unpatch(model)
    layers = [owner.model.layers[1] for owner in (model, reference.model)]
    for layer in layers:
        layer.steering = torch.ones(64, device=device)
        layer.forward = lambda *args, layer=layer, **kwargs: (
            type(layer).forward(layer, *args, **kwargs) + layer.steering
        )
    cache = flexdkv.prefill(flexdkv.patch(model, random_pattern()), ids[:, :300])
    for column in range(300, 306):
        for layer in layers if column == 303 else ():
            layer.steering = -layer.steering
        logits = model(ids[:, column, None], cache=cache).logits
        assert_close(logits[0, 0], reference.logits(ids[0], [(0, 300)])[column])
