"""A cache's operations in any order, with errors injected: its logits, and its allocator's books."""

import contextlib
import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from pages import contents, counted, listed, stored
from reference import assert_close
from tiny import left_padded, random_ids, random_pattern

import flexdkv
from flexdkv import PackedCache

lengths = st.sampled_from([1, 2, 19, 21, 63, 64, 65, 200])
picks = st.integers(0, 10**6)
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 40,
}


@dataclass(frozen=True)
class Sequence:
    columns: torch.Tensor  # zero is padding
    turns: tuple = ()
    evictions: tuple = ()  # (position, what was left of the tokens before it)

    @property
    def ids(self):
        return self.columns[self.columns != 0]


@contextlib.contextmanager
def failing_at(line, error, lines=None):
    """Raises `error` before the `line`th line of flexdkv that runs. `lines` collects those that do."""
    lines = [] if lines is None else lines

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("flexdkv."):
            return None
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(lines) == line + 1:
                raise error
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(error):
            yield
    finally:
        sys.settrace(None)
        torch.set_grad_enabled(True)


def assert_books_balance(caches):
    """No page is leaked, and none is free or counted twice while a sequence lists it."""
    for pool in {cache.batch.pool for cache in caches}:
        expected = listed([cache for cache in caches if cache.batch.pool is pool])
        if counted(pool) != expected:
            gc.collect()  # a traceback holds what its frames prepared
        assert counted(pool) == expected
        assert all(page < len(pool.layers[layer].keys) for layer, page in expected)


@pytest.mark.parametrize(
    ("family", "keep", "compiled"),
    [
        ("llama", None, False),
        ("llama", 0.3, False),
        ("llama", 0.3, True),
        ("sliding", None, False),
        ("sliding", 0.5, False),
    ],
)
def test_any_order_of_operations_agrees_with_the_reference(
    make_pair, family, keep, compiled, device, tmp_path
):
    model, reference = make_pair(compile=compiled) if family == "llama" else make_pair("qwen2", **SLIDING)
    if keep:
        flexdkv.patch(model, random_pattern(), keep=keep, compile=compiled)
        reference.kept = lambda layer, context: torch.ones(2, context, dtype=torch.bool)
    evicted = []

    class Machine(RuleBasedStateMachine):
        def feed(self, entry, rows, failure=None):
            """Run rows of new tokens, check their logits, and lengthen the entry's sequences."""
            (cache, sequences), (new, _), logits = entry, left_padded(rows), None
            mask = torch.cat([torch.stack([s.columns for s in sequences]), new], 1) != 0
            before = [stored(cache, row) for row in range(cache.batch_size)]
            with failure or contextlib.nullcontext(), torch.no_grad():
                logits = model(new, attention_mask=mask, cache=cache).logits
            if cache.get_seq_length() < mask.shape[1]:
                assert logits is None
                return
            entry[1] = []
            for index, (sequence, row) in enumerate(zip(sequences, rows, strict=True)):
                start, evictions = len(sequence.ids), sequence.evictions
                if (
                    keep
                ):  # test_eviction checks which tokens go; here, that attention reads exactly the others
                    left = stored(cache, index)[..., :start]
                    evictions += ((start, left),)
                    evicted.append(bool(before) and not torch.equal(left, before[index]))
                turns = (*sequence.turns, (start, start + len(row)))
                entry[1].append(Sequence(torch.cat([sequence.columns, new[index]]), turns, evictions))
                if logits is not None:
                    expected = reference.logits(entry[1][-1].ids, turns, evictions)[start:]
                    assert_close(logits[index, -len(row) :], expected)

        def tokens(self, sizes, seed):
            return [random_ids(size, seed=seed + row, device=device)[0] for row, size in enumerate(sizes)]

        def entry(self, pick):
            return self.live[pick % len(self.live)]

        @contextlib.contextmanager
        def leaving_others_alone(self, cache):
            """No page is written while another cache lists it."""
            pool = cache.batch.pool
            others = listed(
                [other for other, _ in self.live if other is not cache and other.batch.pool is pool]
            )
            before = contents(pool, others)
            yield
            assert contents(pool, others) == before

        @initialize(sizes=st.lists(lengths, min_size=1, max_size=2), seed=picks)
        def prefill(self, sizes, seed):
            empty = Sequence(torch.empty(0, dtype=torch.long, device=device))
            self.live = [[PackedCache(), [empty] * len(sizes)]]
            self.feed(self.live[0], self.tokens(sizes, seed))

        @rule(
            pick=picks, sizes=st.lists(lengths, min_size=3, max_size=3), line=st.none() | st.integers(0, 700)
        )
        def append(self, pick, sizes, line):
            entry = self.entry(pick)
            error = KeyboardInterrupt if pick % 2 else torch.OutOfMemoryError
            failure = None if line is None or compiled else failing_at(line, error)
            with self.leaving_others_alone(entry[0]):
                self.feed(entry, self.tokens(sizes[: len(entry[1])], pick), failure)

        @rule(pick=picks)
        def chat(self, pick):
            for turn in range(4):
                self.append(pick, [20, 19 - turn, 20], None)

        @rule(pick=picks)
        def append_to_all_in_threads(self, pick):
            with ThreadPoolExecutor(3) as threads:
                list(
                    threads.map(
                        lambda entry: self.feed(entry, self.tokens([7] * len(entry[1]), pick)), self.live
                    )
                )

        @rule(pick=picks)
        def fork(self, pick):
            cache, sequences = self.entry(pick)
            self.live = [[cache.fork(), sequences], *self.live][:3]

        @rule(pick=picks, order=st.lists(picks, min_size=1, max_size=3), beams=st.booleans())
        def reorder(self, pick, order, beams):
            entry = self.entry(pick)
            order = [row % len(entry[1]) for row in order]
            with self.leaving_others_alone(entry[0]):
                (entry[0].reorder_cache if beams else entry[0].batch_select_indices)(
                    torch.tensor(order, device=device)
                )
            entry[1] = [entry[1][row] for row in order]

        @rule(pick=picks, count=st.integers(0, 25) | st.sampled_from(["document", "turn"]))
        def crop(self, pick, count):
            entry = self.entry(pick)
            seen, must_work = entry[0].get_seq_length(), isinstance(count, str)
            if must_work:
                count = seen - entry[0].batch.boundaries[0 if count == "document" else -1].column
            cut = [replace(s, columns=s.columns[: max(seen - count, 0)]) for s in entry[1]]
            if not all(len(s.ids) for s in cut):
                return
            try:
                entry[0].crop(-count)
            except ValueError:
                assert not must_work
                assert count > entry[0].croppable
                return
            for sequence in cut:  # it never succeeds in cutting into a turn that lost tokens
                for start, end in sequence.turns:
                    assert not start < len(sequence.ids) < end or reference.kept(1, end - start).all()
            entry[1] = [
                Sequence(
                    s.columns,
                    tuple(turn for turn in s.turns if turn[1] <= len(s.ids)),
                    tuple(eviction for eviction in s.evictions if eviction[0] < len(s.ids)),
                )
                for s in cut
            ]

        @rule(pick=picks)
        def save_and_load(self, pick):
            entry = self.entry(pick)
            entry[0].save(tmp_path / "cache")
            entry[0] = (
                PackedCache.load(tmp_path / "cache") if pick % 2 else pickle.loads(pickle.dumps(entry[0]))
            )

        @invariant()
        def every_cache_still_answers(self):
            for cache, sequences in self.live:
                assert cache.get_seq_length() == len(sequences[0].columns)
                self.feed([cache, sequences], self.tokens([1] * len(sequences), 0))
                cache.crop(-1)
            assert_books_balance([cache for cache, _ in self.live])

    run_state_machine_as_test(Machine, settings=settings(max_examples=10, stateful_step_count=12))
    assert any(evicted) or not keep


def ask(model, cache, ids):
    model(ids[:, :5], cache=cache)


OPERATIONS = {
    "a question that evicts": ask,
    "a long turn": lambda model, cache, ids: model(ids[:, :100], cache=cache),
    "a crop to the document": lambda model, cache, ids: cache.crop(-80),
    "repeating": lambda model, cache, ids: cache.batch_repeat_interleave(2),
    "forking": lambda model, cache, ids: ask(model, cache.fork(), ids),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_interrupt_at_any_line_leaves_the_old_state_or_the_new(make_pair, device, operation):
    model, ids = make_pair()[0], random_ids(200, device=device)
    flexdkv.patch(model, random_pattern(), keep=0.3, compile=False)

    @torch.no_grad()
    def answer(cache):
        logits = model(ids[:, :3].repeat(cache.batch_size, 1), cache=cache.fork()).logits
        return (cache.batch_size, cache.get_seq_length()), logits

    parent = flexdkv.prefill(model, ids)
    for turn in ids[:, :80].split(20, 1):
        model(turn, cache=parent)
    assert stored(parent)[..., 200:].all()  # and the next turn will evict

    def run(line, lines=None):
        fork = parent.fork()
        with failing_at(line, KeyboardInterrupt, lines):
            OPERATIONS[operation](model, fork, ids)
        return fork

    lines, (old, before) = [], answer(parent)
    expected = dict([(old, before), answer(run(-1, lines))])
    for line in {place: number for number, place in enumerate(lines)}.values():
        fork = run(line)
        state, logits = answer(fork)
        assert_close(logits, expected[state])
    assert_close(answer(parent)[1], before)
    assert_books_balance([parent, fork])
