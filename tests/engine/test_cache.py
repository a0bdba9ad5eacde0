"""PackedCache: its operations in any order, its memory, and its file."""

import gc
import weakref
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from reference import assert_close, assert_generates, storage_bytes
from tiny import left_padded, random_ids, random_pattern, tiny_model

import flexdkv
from flexdkv import PackedCache

TOKEN_BYTES = 2 * 16 * 4  # a key and a value of one head
lengths = st.sampled_from([1, 2, 19, 21, 127, 128, 129, 200])
picks = st.integers(0, 10**6)


@dataclass(frozen=True)
class Sequence:
    columns: torch.Tensor  # zero is padding
    turns: tuple = ()
    last_long_turn: int = 0  # the column where it ended; crop may refuse to go past it

    @property
    def ids(self):
        return self.columns[self.columns != 0]


@pytest.mark.parametrize("family", ["llama", "sliding"])
def test_any_order_of_operations_agrees_with_the_reference(make_pair, compiled, family, device, tmp_path):
    if family == "sliding" and compiled:
        pytest.skip("test_families compiles sliding layers")
    sliding = {
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 40,
    }
    model, reference = make_pair(compile=compiled) if family == "llama" else make_pair("qwen2", **sliding)

    class Machine(RuleBasedStateMachine):
        def feed(self, cache, sequences, rows):
            """Run rows of new tokens, check their logits, and return the longer sequences."""
            new, _ = left_padded(rows)
            mask = torch.cat([torch.stack([s.columns for s in sequences]), new], 1) != 0
            with torch.no_grad():
                logits = model(new, attention_mask=mask, cache=cache).logits
            longer = []
            for sequence, row, columns, own in zip(sequences, rows, new, logits, strict=True):
                start = len(sequence.ids)
                turns = (*sequence.turns, (start, start + len(row)))
                long_turn = mask.shape[1] if new.shape[1] > 20 else sequence.last_long_turn
                longer.append(Sequence(torch.cat([sequence.columns, columns]), turns, long_turn))
                assert_close(own[-len(row) :], reference.logits(longer[-1].ids, turns)[start:])
            return longer

        def tokens(self, sizes, seed):
            return [random_ids(size, seed=seed + row, device=device)[0] for row, size in enumerate(sizes)]

        @initialize(sizes=st.lists(lengths, min_size=1, max_size=2), seed=picks)
        def prefill(self, sizes, seed):
            cache, empty = PackedCache(), Sequence(torch.empty(0, dtype=torch.long, device=device))
            self.live = [[cache, self.feed(cache, [empty] * len(sizes), self.tokens(sizes, seed))]]

        def entry(self, pick):
            return self.live[pick % len(self.live)]

        @rule(pick=picks, sizes=st.lists(lengths, min_size=3, max_size=3))
        def append(self, pick, sizes):
            entry = self.entry(pick)
            entry[1] = self.feed(*entry, self.tokens(sizes[: len(entry[1])], pick))

        @rule(pick=picks)
        def decode(self, pick):
            self.append(pick, [1, 1, 1])

        @rule(pick=picks)
        def fork(self, pick):
            cache, sequences = self.entry(pick)
            self.live = [[cache.fork(), sequences], *self.live][:3]

        @rule(pick=picks, order=st.lists(picks, min_size=1, max_size=3), beams=st.booleans())
        def reorder(self, pick, order, beams):
            entry = self.entry(pick)
            order = [row % len(entry[1]) for row in order]
            (entry[0].reorder_cache if beams else entry[0].batch_select_indices)(
                torch.tensor(order, device=device)
            )
            entry[1] = [entry[1][row] for row in order]

        @rule(pick=picks, count=st.integers(0, 25))
        def crop(self, pick, count):
            entry = self.entry(pick)
            cut = [replace(s, columns=s.columns[: max(len(s.columns) - count, 0)]) for s in entry[1]]
            if not all(len(s.ids) for s in cut):
                return
            try:
                entry[0].crop(-count)
            except ValueError:
                assert len(cut[0].columns) < cut[0].last_long_turn
                return
            for sequence in cut:  # it never succeeds in cutting into a turn that lost tokens
                for start, end in sequence.turns:
                    assert end <= len(sequence.ids) or reference.kept(1, end - start).all()
            entry[1] = [replace(s, turns=tuple(t for t in s.turns if t[1] <= len(s.ids))) for s in cut]

        @rule(pick=picks)
        def save_and_load(self, pick):
            entry = self.entry(pick)
            entry[0].save(tmp_path / "cache")
            entry[0] = PackedCache.load(tmp_path / "cache")

        @invariant()
        def every_cache_still_answers(self):
            for cache, sequences in self.live:
                assert cache.get_seq_length() == len(sequences[0].columns)
                self.feed(cache, sequences, self.tokens([1] * len(sequences), 0))
                cache.crop(-1)

    run_state_machine_as_test(Machine, settings=settings(max_examples=12, stateful_step_count=12))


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
    pages = sum(page.nbytes for layout in cache.layouts for page in layout.pool.pages)
    assert kept * TOKEN_BYTES <= pages <= (kept + rows * 2 * 128) * TOKEN_BYTES
    assert cache.nbytes - pages < 0.01 * pages  # the block lists


def test_a_long_later_turn_is_freed_too(make_pair, device):
    pattern = random_pattern(bins=700, keep=0.2)
    model, ids = make_pair(pattern=pattern)[0], random_ids(3000, device=device)
    cache = flexdkv.prefill(model, ids)
    model(ids, cache=cache)
    assert (
        cache.nbytes
        == storage_bytes(cache)
        < 1.01 * (2 * pattern.token_mask(3000).sum() + 4 * 256) * TOKEN_BYTES
    )


def test_a_fork_copies_no_block_and_a_dropped_one_gives_its_blocks_back(make_pair, device):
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
    gc.disable()  # by reference counting alone
    try:
        output = pair[0].generate(
            random_ids(300, device=device), max_new_tokens=3, return_dict_in_generate=True
        )
        page = weakref.ref(output.cache.layouts[0].pool.pages[0])
        del output
        assert page() is None
    finally:
        gc.enable()


def test_each_layer_is_packed_before_the_next_runs(make_pair, device):
    model, cache, packed = make_pair()[0], PackedCache(), []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: packed.append(len(cache.layouts)))
    model(random_ids(300, device=device), cache=cache)
    assert packed == [1, 2]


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


def test_an_interrupted_pass_never_leaves_a_wrong_cache(make_pair, device):
    def interrupt(*_):
        raise KeyboardInterrupt

    (model, reference), ids = make_pair(), random_ids(400, device=device)
    cache, torn = flexdkv.prefill(model, ids[:, :290]), flexdkv.prefill(model, ids[:, :290])
    with model.model.layers[1].register_forward_pre_hook(interrupt):
        for own, end in [(cache, 295), (torn, 400)]:
            with pytest.raises(KeyboardInterrupt):
                model(ids[:, 290:end], cache=own)
    assert_generates(model, reference, ids[:, :300], [(0, 290)], cache=cache)
    with pytest.raises(ValueError, match="interrupted"):
        model.generate(ids, cache=torn, max_new_tokens=1)


def test_a_saved_cache_holds_nothing_of_its_forks_or_of_cropped_tokens(make_pair, device, tmp_path):
    model, ids = make_pair()[0], random_ids(310, device=device)
    cache = flexdkv.prefill(model, ids[:, :300])
    cache.save(tmp_path / "before")
    model(ids[:, 300:], cache=cache)
    cache.crop(-10)
    fork = cache.fork()
    model(ids[:, 300:], cache=fork)
    cache.save(tmp_path / "after")
    before, after = (PackedCache.load(tmp_path / name).layouts for name in ("before", "after"))
    for one, other in zip(before, after, strict=True):
        assert all(map(torch.equal, one.pool.pages, other.pool.pages))


@pytest.mark.parametrize(
    ("other", "options", "cause"),
    [
        (lambda: tiny_model(head_dim=32), {}, "width 16"),
        (lambda: tiny_model(seed=1), {}, "other weights"),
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
