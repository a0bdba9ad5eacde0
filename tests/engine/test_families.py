"""Model families, adapters, quantised weights and models spread over devices, end to end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from reference import Reference, assert_close, assert_generates, generate_logits
from tiny import left_padded, random_ids, random_pattern, tiny_model
from transformers import AutoModelForCausalLM

import flexdkv

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": SLIDING,
    "phi3": {"partial_rotary_factor": 0.5},
}


@pytest.mark.filterwarnings("error:torch.compile cannot trace")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_the_reference(make_pair, compiled, device, family):
    model, reference = make_pair(family, compile=compiled, **FAMILIES[family])
    assert_generates(model, reference, random_ids(300, device=device), [(0, 300)])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_with_nothing_pruned_matches_its_own_attention(device, family):
    model = tiny_model(family, device=device, **FAMILIES[family])
    model.set_attn_implementation("eager")  # the one that soft-caps
    ids, mask = left_padded([random_ids(n, device=device)[0] for n in (200, 70)])
    expected = generate_logits(model, ids, attention_mask=mask, max_new_tokens=4)[1]
    flexdkv.patch(model, random_pattern(keep=1), compile=False)
    assert_close(generate_logits(model, ids, attention_mask=mask, max_new_tokens=4)[1], expected)
    assert_close(model(ids[:1], use_cache=False).logits[0, -1], expected[0, 0])


@pytest.mark.parametrize("length", [62, 63, 64, 65, 66])
def test_a_sliding_layer_around_its_window(make_pair, device, length):
    model, reference = make_pair("gemma3_text", **SLIDING)
    _, cache = assert_generates(model, reference, random_ids(length, device=device), [(0, length)])
    assert cache.get_seq_length() == length + 3


def test_a_sliding_layer_frees_what_leaves_its_window(make_pair, device):
    model, reference = make_pair("gemma2", compile=True, **FAMILIES["gemma2"])
    ids = random_ids(100, device=device)
    _, cache = assert_generates(model, reference, ids, [(0, 100)], 1500, do_sample=True)
    sliding, full = (cache.batch.sequences[0].table > 0).sum((1, 2))
    assert sliding <= 2 * 8 < full
    with pytest.raises(ValueError, match="cannot crop"):
        cache.crop(-1400)
    cache.crop(-1499)  # the prompt's end
    assert_generates(model, reference, torch.cat([ids, ids[:, :5]], 1), [(0, 100)], cache=cache)


def test_compiled_sliding_windows_with_padding(make_pair, device):
    model, reference = make_pair("gemma2", compile=True, **FAMILIES["gemma2"])
    first, second = ([random_ids(n, seed=n, device=device)[0] for n in own] for own in [(200, 3), (2, 15)])
    (context, context_mask), (turn, turn_mask) = left_padded(first), left_padded(second)
    options = {"cache": flexdkv.prefill(model, context, context_mask), "max_new_tokens": 70}
    mask = torch.cat([context_mask, turn_mask], 1)
    sequences, logits, _ = generate_logits(
        model, torch.cat([context, turn], 1), attention_mask=mask, **options
    )
    for one, two, sequence, own in zip(first, second, sequences, logits, strict=True):
        assert_close(own, reference.logits(torch.cat([one, two, sequence[-70:]]), [(0, len(one))])[-71:-1])


@torch.no_grad()
def test_a_compiled_bfloat16_layer(make_pair, device):
    (model, reference), ids = make_pair(initializer_range=0.1, head_dim=64), random_ids(310, device=device)
    reference.model.bfloat16().float()
    cache = flexdkv.prefill(flexdkv.patch(model.bfloat16(), random_pattern()), ids[:, :300])
    logits = torch.cat([model(token, cache=cache).logits[0] for token in ids[:, 300:].split(1, 1)])
    expected, unpruned = (reference.logits(ids[0], turns)[300:] for turns in ([(0, 300)], []))
    assert (logits - expected).norm() < 0.04 * expected.norm() < 0.2 * (unpruned - expected).norm()


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_in_either_order(compiled, device, patch_first):
    def adapt(model):
        torch.manual_seed(1)
        return get_peft_model(
            model,
            LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False, task_type="CAUSAL_LM"),
        ).eval()

    def patch(model):
        return flexdkv.patch(model, random_pattern(), compile=compiled)

    base, ids = tiny_model(device=device), random_ids(300, device=device)
    plain = Reference(base, random_pattern())
    adapted = Reference(adapt(tiny_model(device=device)).merge_and_unload(), random_pattern())
    model = adapt(patch(base)) if patch_first else patch(adapt(base))
    assert_generates(model, adapted, ids, [(0, 300)])
    with model.disable_adapter():
        assert_generates(model, plain, ids, [(0, 300)])


def test_prefix_tuning_is_refused():
    model = get_peft_model(tiny_model(), PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match="virtual tokens"):
        flexdkv.patch(model, random_pattern())


@pytest.mark.parametrize("patch_first", [False, True])
def test_torchao_weights_in_either_order(device, patch_first):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, reference = tiny_model(device=device), Reference(tiny_model(device=device), random_pattern())
    quantize_(reference.model, Int8WeightOnlyConfig())
    steps = [lambda: flexdkv.patch(model, random_pattern()), lambda: quantize_(model, Int8WeightOnlyConfig())]
    for step in steps if patch_first else reversed(steps):
        step()
    assert_generates(model, reference, random_ids(300, device=device), [(0, 300)])


def test_a_device_map_with_an_offloaded_layer(compiled, device, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    second = "cuda:1" if device == "cuda" and torch.cuda.device_count() > 1 else "disk"
    names = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    places = dict.fromkeys(names, 0 if device == "cuda" else "cpu") | {"model.layers.1": second}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    reference, ids = Reference(tiny_model(device=device), random_pattern()), random_ids(300, device=device)
    flexdkv.patch(model, random_pattern(), compile=compiled)
    assert_generates(model, reference, ids, [(0, 300)], prefill_chunk_size=200)
    assert_generates(flexdkv.unpatch(model), reference, ids, [])


def test_tensor_parallel_ranks_hold_their_own_heads(tmp_path):
    tiny_model(vocab_size=98).save_pretrained(tmp_path)
    worker = Path(__file__).with_name("tensor_parallel_worker.py")
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        worker,
        tmp_path,
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    assert [flexdkv.PackedCache.load(tmp_path / f"rank{rank}").origin.heads for rank in (0, 1)] == [
        range(1),
        range(1, 2),
    ]
