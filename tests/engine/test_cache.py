"""PackedCache: its memory, its forks and its file."""

import gc
import weakref

import pytest
import torch
from pages import contents, counted, listed, page_bytes, stored
from reference import assert_close, storage_bytes
from tiny import left_padded, random_ids, random_pattern, tiny_model

import flexdkv
from flexdkv import PackedCache
from flexdkv.cache.pages import PAGE
from flexdkv.evaluation.packing import pack_context

TOKEN_BYTES = 2 * 16 * 4  # a key and a value of one head


@pytest.mark.parametrize("kv_dtype", [None, "int8"])
@torch.no_grad()
def test_beams_that_cross_block_edges_read_their_own_past(device, kv_dtype):
    model = flexdkv.patch(tiny_model(device=device), random_pattern(), kv_dtype=kv_dtype, compile=False)
    prompts = random_ids(600, device=device).view(
        2, 300
    )  # of one length, so that they can replace each other
    sequences, cache = prompts.repeat_interleave(2, 0), flexdkv.prefill(model, prompts)
    cache.batch_repeat_interleave(2)
    rng = torch.Generator().manual_seed(0)
    for step in range(280):
        order = torch.randint(2, (4,), generator=rng) + torch.tensor([0, 0, 2, 2])
        order = (order.flip(0) if step % 50 == 7 else order).to(device)
        cache.reorder_cache(order)
        sequences = torch.cat([sequences[order], random_ids(4, seed=step, device=device).T], 1)
        logits = model(sequences[:, -1:], cache=cache).logits
    alone = flexdkv.prefill(model, sequences[:, :300])
    for token in sequences[:, 300:].split(14, 1):  # too short a turn to be pruned
        expected = model(token, cache=alone).logits[:, -1:]
    torch.testing.assert_close(logits, expected, atol=3e-4 if kv_dtype is None else 0.02, rtol=0)


@pytest.mark.parametrize("length", [1, 128, 1000, 5000])
def test_nbytes_is_the_storage_held_and_pruned_tokens_are_gone(make_pair, device, length):
    pattern = random_pattern(bins=700, keep=0.2)
    cache = flexdkv.prefill(make_pair(pattern=pattern)[0], random_ids(length, device=device))
    kept, rows = int(pattern.token_mask(length).sum()), 4
    assert cache.nbytes == storage_bytes(cache)
    spare = PAGE * (2 + rows * (1 if device == "cpu" else 4))
    assert kept * TOKEN_BYTES <= page_bytes(cache) == cache.nbytes <= (kept + spare) * TOKEN_BYTES


def test_a_long_later_turn_is_freed_too(make_pair, device):
    pattern = random_pattern(bins=700, keep=0.2)
    model, ids = make_pair(pattern=pattern)[0], random_ids(3000, device=device)
    cache = flexdkv.prefill(model, ids)
    model(ids, cache=cache)
    assert (
        cache.nbytes
        == storage_bytes(cache)
        < 1.01 * (2 * pattern.token_mask(3000).sum() + 4 * (128 if device == "cpu" else 512)) * TOKEN_BYTES
    )


def test_a_fork_copies_no_page_and_a_dropped_one_gives_its_pages_back(make_pair, device):
    model, ids = make_pair()[0], random_ids(2000, device=device)
    cache = flexdkv.prefill(model, ids[:, :1990])
    forks = [cache.fork() for _ in range(10)]
    assert storage_bytes([cache, *forks]) < 1.01 * cache.nbytes
    del forks
    sizes = set()
    for _ in range(5):
        model.generate(ids, cache=cache.fork(), max_new_tokens=3)
        sizes.add(cache.nbytes)
    assert len(sizes) == 1


def test_memory_returns_when_the_output_is_dropped(pair, device):
    def pages_of_a_dropped_output():
        output = pair[0].generate(
            random_ids(300, device=device), max_new_tokens=3, return_dict_in_generate=True
        )
        return weakref.ref(output.cache.batch.pool.layers[0].keys)

    pages = pages_of_a_dropped_output()
    gc.collect()  # compiling leaves cycles
    assert pages() is None
    gc.disable()  # and from then on by reference counting alone
    try:
        assert pages_of_a_dropped_output()() is None
    finally:
        gc.enable()


def test_a_forks_first_question_copies_a_page_a_row_and_never_the_pool(make_pair, device):
    model, ids = make_pair(pattern=random_pattern(bins=700))[0], random_ids(5010, device=device)
    cache = flexdkv.prefill(model, ids[:, :5000])
    pool, document = cache.batch.pool, listed([cache])
    addresses, before = [x.keys.data_ptr() for x in pool.layers.values()], contents(pool, document)
    fork = cache.fork()
    model.generate(ids, cache=fork, max_new_tokens=20)
    assert [x.keys.data_ptr() for x in pool.layers.values()] == addresses
    assert len(document.keys() - listed([fork]).keys()) <= 4
    assert contents(pool, document) == before
    del fork
    assert counted(pool) == document


@torch.no_grad()
def test_bookkeeping_for_many_sequences_is_a_sliver_of_the_pool(device):
    model, pattern = tiny_model(device=device, head_dim=64).bfloat16(), random_pattern(bins=510).at(0.25)
    context = [torch.randn(2, 1, 2, 4096, 64, device=device).bfloat16().unbind()] * 2
    cache = pack_context(flexdkv.patch(model, pattern, compile=False), context, [pattern] * 256)
    cache.reserve(1)
    arrays = [x for one in cache.batch.sequences for x in (one.table, one.dropped, one.evicted)]
    on_host = sum(x.nbytes for x in arrays) + cache.batch.pool.allocator.counts().nbytes
    assert cache.nbytes - page_bytes(cache) + on_host < 0.01 * page_bytes(cache)


def test_each_layer_is_packed_before_the_next_runs(make_pair, device, monkeypatch):
    model, pools, packed = make_pair()[0], [], []
    settings = model.model.flexdkv.runner.settings
    monkeypatch.setattr(settings, "new_pool", lambda new=settings.new_pool: pools.append(new()) or pools[-1])
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: packed.append(len(pools[0].layers)))
    model(random_ids(2100, device=device))
    assert packed == [1, 2]


@pytest.mark.parametrize(
    ("kv_dtype", "compiled"), [(None, False), (None, True), ("fp8", False), ("int4", True)]
)
@pytest.mark.parametrize("how", ["cropped", "a dropped fork", "padding"])
@torch.no_grad()
def test_slots_that_held_nan_are_harmless(compiled, device, kv_dtype, how):
    model = flexdkv.patch(tiny_model(device=device), random_pattern(), kv_dtype=kv_dtype, compile=compiled)
    model.get_input_embeddings().weight[0] = torch.nan
    document, question = random_ids(600, device=device), random_ids(1, device=device)
    expected, cache = (
        model(question, cache=flexdkv.prefill(model, document)).logits,
        flexdkv.prefill(model, document),
    )
    poison, mask = question.new_zeros(1, 6), torch.arange(607, device=device)[None] < 600
    if how == "padding":
        mask[:, -1] = True
        logits = model(torch.cat([poison, question], 1), attention_mask=mask, cache=cache).logits[:, -1:]
    else:
        used = cache if how == "cropped" else cache.fork()
        assert model(poison, cache=used).logits.isnan().all()
        assert model(question, cache=used).logits.isnan().all()  # nor is the fault hidden
        used.crop(-7)
        del used
        logits = model(question, cache=cache).logits
    assert_close(logits, expected)


@pytest.mark.parametrize("grown", ["length", "batch", "turns"])
def test_ten_times_the_job_takes_at_most_ten_times_the_memory(make_pair, device, grown):
    model = make_pair(pattern=random_pattern(bins=700))[0]

    def nbytes(length=500, batch=2, turns=2):
        cache = PackedCache()
        with torch.no_grad():
            for _ in range(turns):
                model(random_ids(length, batch, device=device), cache=cache)
        return cache.nbytes

    assert nbytes(**{grown: {"length": 5000, "batch": 20, "turns": 20}[grown]}) <= 10.3 * nbytes()


def test_crop_refuses_pruned_tokens_and_positive_counts(make_pair, device):
    cache = flexdkv.prefill(make_pair()[0], random_ids(300, device=device))
    for count, cause in [(-1, "pruned"), (5, "negative")]:
        with pytest.raises(ValueError, match=cause):
            cache.crop(count)
    assert cache.get_seq_length() == 300


@torch.no_grad()
def test_loaded_rows_that_share_pages_write_apart(make_pair, device, tmp_path):
    model, questions = make_pair()[0], random_ids(15, 2, device=device)
    cache = flexdkv.prefill(model, random_ids(700, device=device))
    for turn in random_ids(140, device=device).split(20, 1):
        model(turn, cache=cache)
    cache.batch_repeat_interleave(2)
    cache.save(tmp_path / "cache")
    answers = []
    for own in (cache, PackedCache.load(tmp_path / "cache")):
        model(questions[:, :1], cache=own)
        own.crop(-122)
        answers.append(model(questions, cache=own).logits)
    assert_close(*answers)


def test_a_cropped_row_of_nothing_but_padding_starts_afresh_or_is_refused(make_pair, device):
    ids, mask = left_padded([random_ids(n, device=device)[0] for n in (10, 2)])
    model, reference = make_pair()
    cache = flexdkv.prefill(model, ids, mask)
    cache.crop(-2)
    assert_close(
        model(ids[:, -2:], attention_mask=mask, cache=cache).logits[1], reference.logits(ids[1, -2:], [])
    )
    cache = flexdkv.prefill(flexdkv.patch(model, random_pattern(), kv_dtype="int4", compile=False), ids, mask)
    with pytest.raises(ValueError, match="nothing but padding"):
        cache.crop(-2)
    assert stored(cache, 1).shape[-1] == 2


def test_a_saved_cache_holds_nothing_of_its_forks_or_of_cropped_tokens(make_pair, device, tmp_path):
    model, ids = make_pair()[0], random_ids(310, device=device)
    cache = flexdkv.prefill(model, ids[:, :300])
    cache.save(tmp_path / "before")
    model(ids[:, 300:], cache=cache)
    cache.crop(-10)
    fork = cache.fork()
    model(ids[:, 300:], cache=fork)
    cache.save(tmp_path / "after")
    loaded = (PackedCache.load(tmp_path / name).batch.pool.layers.values() for name in ("before", "after"))
    for one, other in zip(*loaded, strict=True):
        assert all(map(torch.equal, one.tensors(), other.tensors()))


def test_identity_is_that_of_the_weights_when_the_cache_was_made(make_pair, device, tmp_path):
    model, ids = make_pair()[0], random_ids(300, device=device)
    model.load_state_dict(tiny_model(seed=1).state_dict())
    flexdkv.prefill(model, ids).save(tmp_path / "cache")
    right = flexdkv.patch(tiny_model(seed=1, device=device), random_pattern(), compile=False)
    assert_close(*(x(ids[:, :3], cache=PackedCache.load(tmp_path / "cache")).logits for x in (right, model)))
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] += 0.01  # which torch does not notice
    with pytest.raises(ValueError, match="other weights"):
        model(ids[:, :3], cache=PackedCache.load(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("other", "options", "cause"),
    [
        (lambda: tiny_model(head_dim=32), {}, "width 16"),
        (lambda: tiny_model(seed=1), {}, "other weights"),
        (
            lambda: tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 10_100.0}),
            {},
            "settings",
        ),
        (lambda: tiny_model().half(), {}, "float32"),
        (tiny_model, {"kv_dtype": "int8"}, "int8"),
    ],
)
def test_a_saved_cache_is_refused_by_a_model_that_it_does_not_fit(
    make_pair, device, tmp_path, other, options, cause
):
    ids = random_ids(300, device=device)
    flexdkv.prefill(make_pair()[0], ids[:, :290]).save(tmp_path / "cache")
    model = flexdkv.patch(other().to(device), random_pattern(), compile=False, **options)
    with pytest.raises(ValueError, match=cause):
        model.generate(ids, cache=PackedCache.load(tmp_path / "cache"), max_new_tokens=1)
