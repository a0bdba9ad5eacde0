"""What holds for every method. A new method adds a row to METHODS."""

import pickle
from dataclasses import replace

import pytest
import torch
from reference import assert_close, generate_logits, storage_bytes
from tiny import left_padded, random_ids, random_pattern, tiny_model

import flexdkv
from flexdkv import FreqDepthKV, KeepAll, PackedCache, ResidualKV, StructKV
from flexdkv.evaluation.packing import pack_by_method
from flexdkv.hf.context import record_context
from flexdkv.methods.named import NAMED

LAYERS = 6
PATTERN = random_pattern(LAYERS, bins=200, keep=0.6)
WHOLE = PATTERN.at(1)
RESIDUAL = ResidualKV(full_layers=(0, 3), read=0.5)
LOSSLESS = ResidualKV(full_layers=(0, 3), untrained=True, bits=None, read=1, full_bits=16)
STRUCT = StructKV(storage=0.4, compute=0.6, at_least=0)

# name: (pattern, kv_dtype), and the same at full budget, where there is one
METHODS = {
    "distance-kv": ((PATTERN, None), (WHOLE, None)),
    "struct-kv": ((STRUCT, None), (StructKV(1, 1), None)),
    "residual-kv": ((RESIDUAL, None), (LOSSLESS, None)),
    "freq-depth-kv": ((FreqDepthKV(), None), (FreqDepthKV(1), None)),
    "freq-depth-kv-dct": ((FreqDepthKV(0.75, "dct"), None), (FreqDepthKV(1, "dct"), None)),
    "int8": ((KeepAll(), "int8"), None),
    "fp8": ((KeepAll(), "fp8"), None),
    "int4": ((KeepAll(), "int4"), None),
    "distance-kv-residual": ((PATTERN, RESIDUAL), (WHOLE, LOSSLESS)),
    "struct-kv-int4": ((STRUCT, "int4"), None),
}
every_method = pytest.mark.parametrize("name", METHODS)


def model_for(device, settings, compile=False, **config):
    model = tiny_model(device=device, num_hidden_layers=LAYERS, **{"initializer_range": 0.08} | config)
    return flexdkv.patch(model, settings[0], kv_dtype=settings[1], compile=compile) if settings else model


@torch.no_grad()
def feed(model, cache, ids, sizes):
    return torch.cat([model(part, cache=cache).logits for part in ids.split(sizes, 1)], 1)


def assert_alike(one, other):
    """A stored number on a rounding edge may go either way, which moves a few logits a little."""
    assert (one - other).abs().mean() < 2e-3


@pytest.mark.parametrize("name", [name for name, (_, lossless) in METHODS.items() if lossless])
def test_full_budget_is_lossless_over_turns_and_long_answers(name, device):
    ids, model = random_ids(900, device=device), model_for(device, METHODS[name][1])
    logits = feed(model, flexdkv.prefill(model, ids[:, :500]), ids[:, 500:], [1, 3, 250] + [1] * 146)
    assert_close(logits, model_for(device, None)(ids).logits[:, 500:])


@every_method
def test_nbytes_is_the_storage_held_and_less_than_dense(name, device):
    model = model_for(device, METHODS[name][0])
    cache = flexdkv.prefill(model, random_ids(1500, device=device))
    assert cache.nbytes == storage_bytes(cache) < 0.8 * 1500 * LAYERS * 2 * 2 * 16 * 4
    model(random_ids(1, device=device), cache=cache)
    assert cache.nbytes == storage_bytes(cache)


@every_method
def test_a_padded_batch_matches_its_rows_alone(name, device):
    model = model_for(device, METHODS[name][0])
    rows = [
        random_ids(n, seed=n, device=device)[0] for n in (645, 3, 390)
    ]  # two reach a block's end as they answer
    ids, mask = left_padded(rows)
    sequences, logits, _ = generate_logits(model, ids, attention_mask=mask, max_new_tokens=8)
    for row, sequence, own in zip(rows, sequences, logits, strict=True):
        alone = feed(model, flexdkv.prefill(model, row[None]), sequence[None, -8:-1], 1)
        assert_alike(alone[0], own[1:])


@every_method
def test_forks_and_saved_caches_continue_as_the_original(name, device, tmp_path):
    model, ids = model_for(device, METHODS[name][0]), random_ids(900, device=device)
    cache, sizes = flexdkv.prefill(model, ids[:, :600]), [1, 290] + [1] * 9
    fork = cache.fork()
    cache.save(tmp_path / "cache")
    feed(model, cache.fork(), ids[:, :300], sizes)  # other tokens, which must disturb nobody
    expected = feed(model, cache, ids[:, 600:], sizes)
    assert_close(feed(model, fork, ids[:, 600:], sizes), expected)
    loaded = PackedCache.load(tmp_path / "cache")
    assert_close(feed(model_for(device, METHODS[name][0]), loaded, ids[:, 600:], sizes), expected)
    assert loaded.nbytes < 1.1 * cache.nbytes


@every_method
def test_beams_and_drafts(name, device):
    model, ids = model_for(device, METHODS[name][0]), random_ids(129, device=device).repeat(1, 5)
    options = {"max_new_tokens": 8, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(ids, num_beams=2, num_return_sequences=2, length_penalty=0.0, **options)
    for sequence, score in zip(output.sequences, output.sequences_scores, strict=True):
        first = model(ids, logits_to_keep=1)
        logits = torch.cat([first.logits, feed(model, first.cache, sequence[None, 645:-1], 1)], 1)[0]
        assert logits.log_softmax(-1).gather(1, sequence[645:, None]).sum().item() == pytest.approx(
            score.item(), abs=0.02
        )
    drafted = model.generate(ids, prompt_lookup_num_tokens=4, **options)
    assert drafted.cache.get_seq_length() == drafted.sequences.shape[1] - 1 == 652


@every_method
def test_compiled_equals_uncompiled(name, device):
    ids, results = random_ids(705, device=device), []
    for compiled in (False, True):
        model = model_for(device, METHODS[name][0], compiled)
        results.append(feed(model, flexdkv.prefill(model, ids[:, :700]), ids[:, 700:], [3, 1, 1]))
    assert_alike(*results)


@pytest.mark.parametrize("name", ["int8", "fp8", "int4", "residual-kv", "freq-depth-kv"])
def test_a_codec_is_nearer_to_dense_than_dropping_the_tokens(name, device):
    ids = random_ids(720, device=device)
    dense, errors = model_for(device, None)(ids).logits[:, 700:], []
    for settings in (
        METHODS[name][0],
        (replace(PATTERN, bits=torch.zeros_like(PATTERN.bits), recent=128), None),
    ):
        model = model_for(device, settings)
        errors.append(
            (feed(model, flexdkv.prefill(model, ids[:, :700]), ids[:, 700:], 20) - dense).abs().mean()
        )
    assert errors[0] < {"int8": 0.03, "fp8": 0.1}.get(name, 0.7) * errors[1]


@pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])
def test_eight_bits_survive_a_one_token_prompt(kv_dtype, device):
    ids, model = random_ids(200, device=device), model_for(device, (KeepAll(), kv_dtype))
    logits = feed(model, flexdkv.prefill(model, ids[:, :1]), ids[:, 1:], 199)
    assert (logits - model_for(device, None)(ids).logits[:, 1:]).abs().mean() < 0.03


@pytest.mark.parametrize(
    "name", [name for name, arguments in NAMED.items() if arguments["pattern"] is not None]
)
def test_defaults_leave_a_short_prompt_whole(name, device):
    ids, arguments = random_ids(100, device=device), NAMED[name]
    model = model_for(device, (arguments["pattern"], arguments.get("kv_dtype")))
    logits = feed(model, flexdkv.prefill(model, ids[:, :90]), ids[:, 90:], 1)
    error = (logits - model_for(device, None)(ids).logits[:, 90:]).abs().mean()
    assert error < {"int8": 0.03, "fp8": 0.03, "int4": 0.1}.get(name, 1e-5)


@pytest.mark.parametrize(
    "method", [LOSSLESS, StructKV(1, 1), FreqDepthKV(1)], ids=lambda method: type(method).__name__
)
def test_sliding_layers_are_left_alone(method, device):
    config = {
        "family": "gemma3_text",
        "layer_types": ["full_attention", "sliding_attention"] * 3,
        "sliding_window": 64,
    }
    ids, model = random_ids(660, device=device), model_for(device, (method, None), **config)
    logits = feed(model, flexdkv.prefill(model, ids[:, :640]), ids[:, 640:], 1)
    assert_close(logits, model_for(device, None, **config)(ids).logits[:, 640:])


@pytest.mark.parametrize("name", [name for name in METHODS if not name.startswith("struct")])
def test_a_recorded_context_packs_as_a_prefill_does(name, device):
    model, ids, queries = model_for(device, METHODS[name][0]), random_ids(605, device=device), []
    recorded = pack_by_method(
        model, ids[0, :600].tolist(), record_context(model, ids[:, :600], queries), queries
    )
    assert_alike(
        *(feed(model, cache, ids[:, 600:], 1) for cache in (recorded, flexdkv.prefill(model, ids[:, :600])))
    )


@every_method
def test_a_long_answer_is_cropped_away_exactly(name, device):
    model, ids = model_for(device, METHODS[name][0]), random_ids(700, device=device)
    cache = flexdkv.prefill(model, ids[:, :690])
    first = generate_logits(model, ids, cache=cache, max_new_tokens=280)[1]
    copy = pickle.loads(pickle.dumps(cache))
    assert copy.nbytes < 1.1 * cache.nbytes
    for own in (copy, cache):
        own.crop(690 - own.get_seq_length())
        assert_close(generate_logits(model, ids, cache=own, max_new_tokens=2)[1], first[:, :2])
