from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close
from tiny import random_ids, random_pattern, tiny_model
from torch.nn.functional import silu

import flexdkv
from flexdkv import ResidualKV
from flexdkv.architecture import Architecture
from flexdkv.cache.archive import Archive
from flexdkv.hf.context import record_context
from flexdkv.hf.setup import rotation_of
from flexdkv.hf.support import inspect_model
from flexdkv.learning.residual_codec import fit_pca, train_mlp
from flexdkv.methods.integers import dequantize, quantize
from flexdkv.methods.residual import linear_codec, reference_places, residual_codes
from flexdkv.methods.residual_file import write_codec
from flexdkv.methods.rotation import Rotation
from flexdkv.methods.seams import Strip, extend

ARCHITECTURE = Architecture("toy", 4, 2, 16, (None,) * 3)


def bound(**options):
    method = ResidualKV(**{"full_layers": (0,)} | options)
    return method.for_model(ARCHITECTURE, Rotation(0.5 ** torch.arange(8)), pruned=False)


def code(method, k, v, ends):
    """An archive of layer 1, extended up to each of `ends` in turn."""
    archive = Archive(2)
    for end in ends:
        exact = torch.cat([torch.arange(8), torch.arange(8 + archive.tokens, k.shape[1])])
        archive = extend(
            method, archive, Strip(1, k[:, exact], v[:, exact], exact.int(), slice(8, end - archive.tokens))
        )
    return archive


def decode(method, archive, picks=None):
    return torch.stack(method.decode(archive, 1, picks, lambda function, *arguments: function(*arguments)))


@pytest.fixture
def keys_and_values():
    return torch.randn(2, 2, 530, 16, generator=torch.Generator().manual_seed(0))


def test_reference_schedule_vectors():
    assert reference_places(8, 10, 0.02, 81)[8:] == [8, 18, 28, 38, 48, 58, 69, 80]
    coded_end = 8 + (262_144 - 8 - 128) // 128 * 128
    assert [len(reference_places(8, 10, growth, coded_end)) - 8 for growth in (0, 0.001)] == [26_189, 3_354]


def test_default_layers_and_width_for_llama():
    llama = Architecture("llama", 32, 8, 128, (None,) * 32)
    method = ResidualKV().for_model(llama, Rotation(torch.ones(64)), pruned=False)
    assert (method.full_layers, method.width_for(2048)) == ((0, 1, 2, 8, 18), 512)


def test_chunks_give_the_same_codes_and_no_token_points_ahead(keys_and_values):
    method = bound(untrained=True)
    whole, chunked = code(method, *keys_and_values, [520]), code(method, *keys_and_values, [136, 392, 520])
    for name, tensor in whole.tensors.items():
        assert torch.equal(tensor.float(), chunked.tensors[name].float()), name
    places = torch.tensor(reference_places(8, 10, 0.001, 520))
    assert (places[whole.tensors["neighbours"].long()] <= torch.arange(8, 520)[:, None]).all()


def test_codes_are_really_four_bits(keys_and_values):
    stored = code(bound(code_share=0.5), *keys_and_values, [520]).tensors
    assert (stored["codes"].dtype, stored["codes"].nbytes) == (torch.uint8, 512 * 32 // 2)
    assert stored["references"].dtype == torch.float8_e4m3fn


def test_decoding_a_subset_equals_indexing(keys_and_values):
    method, picks = bound(), torch.randperm(512)[:128]
    archive = code(method, *keys_and_values, [520])
    torch.testing.assert_close(decode(method, archive, picks), decode(method, archive)[:, :, picks])


@given(bits=st.sampled_from([2, 4]), scale=st.sampled_from([0, 1e-3, 1, 300]), dim=st.sampled_from([-1, -2]))
def test_rounding_is_within_half_a_step(bits, scale, dim):
    x = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0)) * scale + 1
    codes, low, step = quantize(x, bits, dim, x.dtype)
    assert (
        (dequantize(codes, low, step, bits, x.dtype) - x).abs()
        <= step / 2 + 2e-3 * x.abs().amax(dim, keepdim=True)
    ).all()


def test_pca_error_never_rises_with_the_width():
    x = torch.randn(300, 64) * torch.linspace(0.1, 2, 64)
    codecs = [linear_codec(x.T @ x, torch.ones(64), width) for width in (8, 16, 32, 64)]
    errors = [(residual_codes(x, 0, codec) @ codec["decoder"] - x).norm().item() for codec in codecs]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 1e-2


def test_the_reader_picks_what_any_head_of_the_full_layer_attends_to_most():
    reader, q, k = bound(read=0.2).reader(), torch.randn(4, 16), torch.randn(2, 512, 16)
    reader.observe(0, q, k)
    weights = torch.stack([(k[head // 2] @ q[head] / 4).softmax(0) for head in range(4)]).amax(0)
    assert reader.picks(0) is None
    assert set(reader.picks(1).tolist()) == set(weights.topk(128).indices.tolist())


@torch.no_grad()
def test_picking_changes_the_step_but_not_the_store():
    model, ids, results = tiny_model(num_hidden_layers=4), random_ids(901), []
    for read in (1, 0.17):
        cache = flexdkv.prefill(
            flexdkv.patch(model, ResidualKV(read=read, full_layers=(0,)), compile=False), ids[:, :900]
        )
        results.append((cache.nbytes, model(ids[:, 900:], cache=cache).logits))
    assert results[0][0] == results[1][0]
    assert not torch.allclose(results[0][1], results[1][1], atol=1e-2)


@torch.no_grad()
def test_the_tail_is_coded_each_time_it_reaches_256():
    model, ids = tiny_model(), random_ids(400)
    dense = model(ids).logits
    cache = flexdkv.prefill(
        flexdkv.patch(model, ResidualKV(full_layers=(0,), full_bits=16), compile=False), ids[:, :250]
    )
    for column in range(250, 400):
        logits = model(ids[:, column : column + 1], cache=cache).logits
        assert cache.batch.sequences[0].archives[1][0].tokens == (column >= 264) * 128 + (column >= 392) * 128
        if column < 264:
            assert_close(logits[:, 0], dense[:, column])


def test_a_later_turn_is_coded_at_its_own_positions():
    pattern, ids = random_pattern(bins=100, keep=0.7), random_ids(1001)
    model = flexdkv.patch(tiny_model(), pattern, kv_dtype=ResidualKV(full_layers=(0,)), compile=False)
    cache = flexdkv.prefill(model, ids[:, :500])
    model(ids[:, 500:1000], cache=cache)
    model(ids[:, 1000:], cache=cache)
    kept = pattern.token_mask(500, 1).repeat(1, 2)
    for archive, own in zip(cache.batch.sequences[0].archives[1], kept, strict=True):
        assert archive.tokens >= 384
        assert archive.tensors["positions"].tolist() == own.nonzero()[8 : 8 + archive.tokens, 0].tolist()


@pytest.mark.parametrize("trained", [False, True])
def test_a_fitted_codec_is_used_and_saved_with_the_cache(trained, tmp_path):
    model, ids, losses = tiny_model(initializer_range=0.08), random_ids(420), []
    method = ResidualKV(full_layers=(0,), full_bits=16, code_share=1)
    if trained:
        weights = train_mlp(model, method, iter([ids[:, :100]] * 40), 40, 64, losses.append)
        assert losses[-1] < losses[0]
        assert all(parameter.grad is None for parameter in model.parameters())
    else:
        weights = fit_pca(model, method, iter([random_ids(300, seed=1)]))
    write_codec(tmp_path / "codec", weights, inspect_model(model))
    dense = model(ids).logits[:, 400:]
    cache = flexdkv.prefill(
        flexdkv.patch(model, replace(method, codec=tmp_path / "codec"), compile=False), ids[:, :400]
    )
    assert set(cache.batch.sequences[0].archives[1][0].weights) == set(weights[1])
    cache.save(tmp_path / "cache")
    logits = model(ids[:, 400:], cache=cache).logits
    if trained:
        # Forty steps give a poor codec, so it is held to the paper's formula and not to the dense model.
        k, v = (x[0] for x in record_context(model, ids[:, :400])[1])
        exact = replace(method, codec=tmp_path / "codec", bits=None)
        exact = exact.for_model(inspect_model(model), rotation_of(model), pruned=False)
        archive = code(exact, k, v, [392])
        x = exact.rotation.joined(k, v, torch.arange(400))[8 : 8 + archive.tokens]
        mean = archive.tensors["references"][archive.tensors["neighbours"].long()].mean(1)
        gate, up, down, decoder = (weights[1][name] for name in ("gate", "up", "down", "decoder"))
        coded, base = ((silu(y @ gate) * (y @ up)) @ down for y in (x, mean))
        rebuilt = exact.rotation.joined(*decode(exact, archive), torch.arange(8, 8 + archive.tokens))
        torch.testing.assert_close(rebuilt, (coded - base) @ decoder + mean, atol=1e-4, rtol=0)
    else:
        assert (logits - dense).abs().mean() < 0.02
    assert_close(
        flexdkv.patch(model, method, compile=False)(
            ids[:, 400:], cache=flexdkv.PackedCache.load(tmp_path / "cache")
        ).logits,
        logits,
    )
    with pytest.raises(ValueError, match="the codec is for"):
        flexdkv.patch(tiny_model(head_dim=32), replace(method, codec=tmp_path / "codec"))
