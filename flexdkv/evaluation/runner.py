"""Crosses probes with methods. One dense prefill serves every static pattern, each as a row of one batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from flexdkv.api import patch
from flexdkv.evaluation import answers
from flexdkv.evaluation.journal import Entry, Journal, Value
from flexdkv.evaluation.methods import Bench, Patched, Setup, Variant
from flexdkv.evaluation.packing import pack_by_method, pack_context
from flexdkv.evaluation.probes import Probe
from flexdkv.hf.cache import PackedCache
from flexdkv.hf.context import Context, record_context
from flexdkv.hf.patching import prefill, settings_of
from flexdkv.hf.support import input_device
from flexdkv.identity import digest
from flexdkv.pattern import Pattern


@dataclass(frozen=True)
class Protocol:
    after_question: bool = False  # prune where plain `generate` does
    max_new_tokens: int | None = None  # lowers the tasks' own limits
    cache_bytes: float = 8e9  # for the rows of one batch; a single row may take more
    compile: bool = True


class Recorded(NamedTuple):
    """One dense pass."""

    context: Context
    queries: list[Tensor] | None  # only if some method looks at them

    def prefix(self, tokens: int) -> "Recorded":
        context = [(k[:, :, :tokens], v[:, :, :tokens]) for k, v in self.context]
        return Recorded(context, self.queries and [q[:, :, :tokens] for q in self.queries])


class Runner:
    """Leaves the model patched."""

    def __init__(
        self, bench: Bench, variants: Sequence[Variant], journal: Journal, protocol: Protocol
    ) -> None:
        self.bench, self.variants, self.journal, self.protocol = bench, variants, journal, protocol
        self.model = bench.model
        generation = bench.model.generation_config.to_diff_dict()  # its stop tokens end an answer
        self.model_key = digest(bench.identity, generation | {"transformers_version": None})
        self._patch_dense()

    @torch.no_grad()
    def run(self, probes: Sequence[Probe]) -> list[list[Entry]]:
        """[probe][variant], measuring only what the journal lacks."""
        probes = [self._as_run(probe) for probe in probes]
        longest = max(probes, key=lambda probe: probe.boundary)
        shared = cache(partial(self._record, longest))
        entries = []
        for _, same_context in groupby(probes, lambda probe: probe.prompt[: probe.boundary]):
            group = list(same_context)
            is_prefix = group[0].prompt[: group[0].boundary] == longest.prompt[: group[0].boundary]
            entries += self._run_group(group, shared if is_prefix else cache(partial(self._record, group[0])))
        return entries

    def _as_run(self, probe: Probe) -> Probe:
        late = self.protocol.after_question and probe.kind not in ("kl", "worth")
        limit = min(probe.limit, self.protocol.max_new_tokens or probe.limit)
        return replace(probe, limit=limit, boundary=len(probe.prompt) if late else probe.boundary)

    def _run_group(self, probes: list[Probe], context: Callable[[], Recorded]) -> list[list[Entry]]:
        """For probes with one context and boundary."""
        ids, done = probes[0].prompt[: probes[0].boundary], self.journal.entries
        setups = [variant.setup(len(ids)) for variant in self.variants]
        setup_keys, dense_key = list(map(_setup_key, setups)), _setup_key(self.bench.dense)
        probe_keys = [digest(self.model_key, p.kind, p.prompt, p.boundary, p.target, p.limit) for p in probes]
        missing = {
            key: setup
            for key, setup in zip(setup_keys, setups, strict=True)
            if any(probe_key + key not in done for probe_key in probe_keys)
        }
        tokens = min(len(ids), *(len(probe.prompt) - 1 for probe in probes))
        dense = cache(lambda: self._pack(context(), tokens, [self.bench.dense]))
        references = [
            self._dense_logits(probe, dense) if any(probe_key + key not in done for key in missing) else None
            for probe, probe_key in zip(probes, probe_keys, strict=True)
        ]
        dense.cache_clear()
        for kept, packed in self._caches(missing, ids, context):
            for probe, probe_key, reference in zip(probes, probe_keys, references, strict=True):
                if any(probe_key + key not in done for key in kept):
                    values = zip(
                        kept, self._measure(packed, probe, reference, [*kept] == [dense_key]), strict=True
                    )
                    self.journal.add({probe_key + key: Entry(kept[key], value) for key, value in values})
            del packed  # before the next batch is packed
        return [[done[probe_key + key] for key in setup_keys] for probe_key in probe_keys]

    def _measure(
        self, packed: PackedCache, probe: Probe, dense_logits: Tensor | None, is_dense: bool
    ) -> Sequence[Value]:
        if probe.kind == "kl":
            assert dense_logits is not None
            return answers.divergences(self.model, packed, probe, dense_logits)
        if probe.kind == "worth":
            assert dense_logits is not None
            if is_dense:  # which the reference has already run
                return answers.worths(dense_logits[:1], probe, dense_logits)
            logits = answers.forced_logits(self.model, packed, probe.prompt, probe.target)
            return answers.worths(logits, probe, dense_logits)
        begun = [] if dense_logits is None else [int(dense_logits.argmax())]
        if probe.kind == "exact":
            return answers.exact_matches(self.model, packed, probe, begun)
        return answers.generated_texts(self.model, self.bench.tokenizer, packed, probe, begun)

    def _dense_logits(self, probe: Probe, dense: Callable[[], PackedCache]) -> Tensor | None:
        """KL's reference; or, with the boundary after the question, the first token's, which is dense."""
        is_forced = probe.kind in ("kl", "worth")
        if not is_forced and probe.boundary < len(probe.prompt):
            return None
        target = probe.target if is_forced else [0]
        logits = answers.forced_logits(self.model, dense(), probe.prompt, target)[0]
        return torch.stack([logits, answers.bare_logits(self.model, probe)]) if probe.bare else logits

    def _caches(
        self, setups: dict[str, Setup], ids: list[int], context: Callable[[], Recorded]
    ) -> Iterator[tuple[dict[str, float], PackedCache]]:
        """Caches that cover `setups`, each with the share of the dense bytes that its rows keep."""
        dense_bytes = self.bench.architecture.dense_bytes(len(ids), self.model.dtype.itemsize)
        patterns = {key: setup for key, setup in setups.items() if isinstance(setup, Pattern)}
        shares = {key: pattern.kept_share(len(ids)) for key, pattern in patterns.items()}
        for batch in _batches(shares, self.protocol.cache_bytes / dense_bytes):
            yield batch, self._pack(context(), len(ids), [patterns[key] for key in batch])
        for key, setup in setups.items():
            if isinstance(setup, Patched):
                packed = self._pack_patched(setup, ids, context)
                yield {key: packed.nbytes / dense_bytes}, packed
                del packed
                self._patch_dense()

    def _record(self, probe: Probe) -> Recorded:
        ids = torch.tensor([probe.prompt[: probe.boundary]], device=input_device(self.model))
        wanted = any(isinstance(variant.setup(probe.boundary), Patched) for variant in self.variants)
        queries: list[Tensor] | None = [] if wanted else None
        return Recorded(record_context(self.model, ids, queries), queries)

    def _pack(self, recorded: Recorded, tokens: int, patterns: list[Pattern]) -> PackedCache:
        return pack_context(self.model, recorded.prefix(tokens).context, patterns)

    def _pack_patched(self, setup: Patched, ids: list[int], context: Callable[[], Recorded]) -> PackedCache:
        patch(self.model, **setup.arguments, tokenizer=self.bench.tokenizer, compile=self.protocol.compile)
        if settings_of(self.model).selector.shortens_prefill:
            return prefill(self.model, torch.tensor([ids]))
        recorded = context().prefix(len(ids))
        return pack_by_method(self.model, ids, recorded.context, recorded.queries or [])

    def _patch_dense(self) -> None:
        """The patched pattern governs later turns, so with this one no question is ever pruned."""
        patch(self.model, self.bench.dense, compile=self.protocol.compile)


def _setup_key(setup: Setup) -> str:
    """Patterns that keep the same tokens share their measurements, whatever their scores."""
    if isinstance(setup, Pattern):
        return digest(setup.block, setup.sink, setup.recent, setup.bits)
    return digest(setup.arguments)


def _batches(shares: dict[str, float], room: float) -> Iterator[dict[str, float]]:
    batch: dict[str, float] = {}
    for key, share in shares.items():
        if batch and sum(batch.values()) + share > room:
            yield batch
            batch = {}
        batch[key] = share
    if batch:
        yield batch
