"""The same model and settings, exactly; and the looser kinship that finds a shipped pattern."""

import copy

import pytest
import torch
from accelerate import cpu_offload, disk_offload
from peft import LoraConfig, get_peft_model
from tiny import random_ids, random_pattern, tiny_model
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoConfig, AutoModelForCausalLM

import flexdkv
from flexdkv import identity
from flexdkv.hf.support import inspect_model
from flexdkv.identity import descends_from, digest, landmarks, model_identity
from flexdkv.methods.rotation import Rotation
from flexdkv.pattern.sources import shipped_for


def of(model, **options):
    return model_identity(model.get_decoder(), **options)


def lora(**options):
    return LoraConfig(r=2, target_modules=["k_proj", "v_proj"], init_lora_weights=False, **options)


def test_every_bit_and_its_place_count():
    x = torch.randn(3 * 4096 + 5, generator=torch.Generator().manual_seed(0))
    variants = [x, -x, x.roll(1), x.view(torch.int32), x[None], torch.cat([x[:8192].roll(4096), x[8192:]])]
    for place in (0, 4095, 4096, len(x) - 1):
        for bit in range(32):
            variants.append(x.clone())
            variants[-1].view(torch.int32)[place] ^= torch.tensor(1 << bit).int()
    assert len(set(map(digest, variants))) == len(variants)
    odd = x.bfloat16()[1:]
    assert digest(odd, x[:9000].view(90, 100).T) == digest(odd.clone(), x[:9000].view(90, 100).T.contiguous())


def test_a_method_is_digested_by_its_contents():
    def bound(value):
        method = flexdkv.ResidualKV(weights={0: {"decoder": torch.full([2, 2], value)}})
        return method.for_model(inspect_model(tiny_model()), Rotation(torch.ones(8)), pruned=False)

    same, again, other = map(bound, (1.0, 1.0, 2.0))
    assert digest(same) == digest(again) != digest(other)


def test_the_identity_is_the_one_in_saved_files():
    model = tiny_model()
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) % 251 / 256).view_as(weight)
    assert of(model) == "920afd84a982a8a38df68cc0"


def test_what_changes_no_result_changes_no_identity(tmp_path, monkeypatch):
    model = tiny_model()
    expected = of(model)
    model.save_pretrained(tmp_path / "copy")
    assert (
        of(AutoModelForCausalLM.from_pretrained(tmp_path / "copy", attn_implementation="eager")) == expected
    )
    assert of(tiny_model(use_cache=False, eos_token_id=3)) == expected
    flexdkv.prefill(flexdkv.patch(model, random_pattern(), compile=False), random_ids(40))
    assert of(model, fresh=True) == expected
    with torch.inference_mode():
        assert of(tiny_model()) == expected
    monkeypatch.setitem(identity._defaults(type(model.config)), "added_later", 3)
    assert of(tiny_model(added_later=3, layer_types=["full_attention"] * 2)) == expected
    assert of(tiny_model(added_later=4)) != expected


def test_settings_and_dtypes_count():
    models = [
        tiny_model(),
        tiny_model(seed=1),
        tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 5e5}),
        tiny_model(rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}),
        tiny_model(rms_norm_eps=1e-3),
        tiny_model(hidden_act="gelu"),
        tiny_model().half(),
        tiny_model().bfloat16(),
        tiny_model("mistral", sliding_window=None),
        tiny_model("mistral", sliding_window=8),
    ]
    assert len(set(map(of, models))) == len(models)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.load_state_dict(tiny_model(seed=1).state_dict()),
        lambda model: model.model.layers[1].mlp.up_proj.weight.detach()[3, 5].add_(1e-6),
        lambda model: model.model.layers[1].mlp.up_proj.weight.data.mul_(1.001),
        lambda model: model.model.embed_tokens.weight.data[50].zero_(),
    ],
)
def test_a_repeat_call_sees_an_edit(edit):
    model = tiny_model()
    before = of(model)
    edit(model)
    assert before != of(model) == of(copy.deepcopy(model))


def test_a_repeat_call_hashes_nothing_and_a_fresh_one_misses_nothing(monkeypatch):
    model = tiny_model()
    before = of(model)
    with monkeypatch.context() as patched:
        patched.delattr(identity, "_hash_tensor")
        assert of(model) == before
    model.model.layers[1].mlp.up_proj.weight.data[0, 1] += 1e-6
    assert of(model, fresh=True) != before


def test_adapters_count_while_they_apply():
    base, model = of(tiny_model()), get_peft_model(tiny_model(), lora())
    seen = [base, of(model)]
    model.add_adapter("second", lora())
    assert of(model) == seen[1]
    with model.disable_adapter():
        assert of(model) == base
    model.set_adapter("second")
    seen.append(of(model))
    model.get_decoder().layers[0].self_attn.k_proj.set_scale("second", 0.5)
    seen.append(of(model))
    model.merge_adapter()
    seen.append(of(model))
    seen.append(of(model.unload()))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloaded_weights_are_read(place, tmp_path):
    model, cpu = tiny_model(), torch.device("cpu")
    cpu_offload(model, cpu) if place == "cpu" else disk_offload(model, tmp_path, cpu)
    assert model.model.norm.weight.is_meta
    assert of(model) == of(tiny_model())
    assert landmarks(model) == landmarks(tiny_model())


def test_quantised_weights_count_by_codes_and_scales():
    first, second = tiny_model(), tiny_model()
    for model in (first, second):
        quantize_(model, Int8WeightOnlyConfig())
    assert of(first) == of(second) != of(tiny_model())
    first.model.layers[0].mlp.up_proj.weight.scale[7] *= 2
    second.model.layers[0].mlp.up_proj.weight.qdata[7, 7] ^= 1
    assert len({of(first), of(second), of(tiny_model())}) == 3
    assert descends_from(first, landmarks(tiny_model()))
    assert not descends_from(first, landmarks(tiny_model(seed=1)))


@pytest.mark.real_model
def test_a_shipped_pattern_follows_the_weights_and_not_the_name():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    architecture, model.name_or_path = inspect_model(model), "renamed"
    changes = [
        lambda: model,
        model.half,
        model.bfloat16,
        lambda: get_peft_model(model, lora()),
        lambda: quantize_(model, Int8WeightOnlyConfig()) or model,
    ]
    for change in changes:
        assert shipped_for(change(), architecture).info["model"] == name
    impostor = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    impostor.name_or_path = "vs-SmolLM2-135M-Instruct/"
    assert shipped_for(impostor, architecture) is None
