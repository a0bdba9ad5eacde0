"""The table of methods that `flexdkv eval` compares, and how each meets a budget."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from flexdkv.evaluation.kvzip import fit_kvzip
from flexdkv.files import PathLike
from flexdkv.hf.support import inspect_model, window_of
from flexdkv.identity import digest, model_identity, tokenizer_identity
from flexdkv.learning import learn
from flexdkv.learning.library import Library
from flexdkv.learning.recipe import Progress
from flexdkv.learning.team import Team
from flexdkv.methods.allowance import Budget
from flexdkv.methods.budget import OnePattern, Patterns
from flexdkv.methods.named import NAMED
from flexdkv.methods.seams import Codec, Selector
from flexdkv.pattern import Pattern
from flexdkv.pattern.ablations import ABLATIONS, ablate
from flexdkv.pattern.baselines import ANY_LENGTH, streaming_llm
from flexdkv.pattern.rule import check_keep
from flexdkv.pattern.sources import pattern_for, shipped_for

DENSE, DISTANCE_KV = "dense", "distance-kv"
_STREAMING_SINK = 4
_REMAINDER_BLOCK = 64


@dataclass(frozen=True)
class Patched:
    """A method that is more than a static pattern, so it cannot share a batch with the others."""

    arguments: dict[str, Any]  # for `patch`


Setup = Pattern | Patched


@dataclass(frozen=True)
class Method:
    setup: Callable[[float | None, int], Setup]  # (keep, context tokens); None is Distance-KV's own budget
    note: str = ""
    takes_budget: bool = True


@dataclass(frozen=True)
class Variant:
    """A method at one budget."""

    name: str
    keep: float | None
    method: Method

    def setup(self, context: int) -> Setup:
        return self.method.setup(self.keep, context)


@dataclass
class Bench:
    """What methods are made from."""

    model: Any
    tokenizer: Any
    source: Pattern | PathLike | None  # the Distance-KV pattern; None is the one that `patch` would find
    length: int  # to fit baselines at
    folder: Path  # where fitted baselines are kept
    progress: Progress

    def __post_init__(self) -> None:
        self.architecture = inspect_model(self.model)
        self.identity = digest(model_identity(self.model, fresh=True), tokenizer_identity(self.tokenizer))
        self.dense = self.windowed(ANY_LENGTH)

    @cached_property
    def patterns(self) -> Patterns:
        found = shipped_for(self.model, self.architecture) if self.source is None else self.load(self.source)
        return Library(self.model, self.tokenizer) if found is None else OnePattern(found)

    @property
    def pattern(self) -> Pattern:
        return self.patterns.near(self.length)

    def load(self, source: Pattern | PathLike) -> Pattern:
        return pattern_for(source, self.architecture)

    def windowed(self, window: int) -> Pattern:
        fields = streaming_llm(self.architecture.layers, self.architecture.kv_heads, window, _STREAMING_SINK)
        return Pattern(**fields, architecture=self.architecture)

    def budget(self, keep: float | None, context: int) -> float:
        return self.patterns.near(context).kept_share(context) if keep is None else keep

    def fitted(self, name: str, fit: Callable[[Path], Pattern]) -> Pattern:
        """What `fit` gives, computed once for this model and length. It is passed a checkpoint's path."""
        path, team = self.folder / f"{name}-{digest(self.identity, self.length)}.safetensors", Team()
        saved = team.from_leader(lambda: Pattern.read(path) if path.exists() else None)
        checkpoint = path.with_suffix(".checkpoint")
        pattern = saved or fit(checkpoint)
        if team.leads and saved is None:
            pattern.save(path)
            checkpoint.unlink(missing_ok=True)
        return self.load(team.from_leader(lambda: pattern))  # devices may round differently


def within(pattern: Pattern, keep: float, context: int) -> Pattern:
    """`pattern` in `keep` of the bytes of this context, or as near as the tokens that always stay allow."""
    assert pattern.scores is not None
    if pattern.block >= ANY_LENGTH:  # whole heads: what is too little for one more goes to its nearest tokens
        scores = pattern.scores.expand(-1, -1, math.ceil(context / _REMAINDER_BLOCK))
        pattern = replace(pattern, bits=torch.zeros(scores.shape), block=_REMAINDER_BLOCK, scores=scores)
    least = replace(pattern, bits=torch.zeros_like(pattern.bits))
    return least if least.kept_share(context) >= keep else pattern.at(keep, context)


def _dense(bench: Bench) -> Method:
    return Method(lambda keep, context: bench.dense, takes_budget=False)


def _distance_kv(bench: Bench) -> Method:
    def setup(keep: float | None, context: int) -> Pattern:
        pattern = bench.patterns.near(context)
        return pattern if keep is None else within(pattern, keep, context)

    return Method(setup, takes_budget=bench.pattern.scores is not None)


def _budgeted(budget: float | str, bench: Bench) -> Method:
    def setup(keep: float | None, context: int) -> Patched:
        return Patched({"pattern": bench.patterns.near(context), "budget": budget})

    return Method(
        setup,
        "Distance-KV, with the tokens and bits that this budget buys; kept counts all storage held",
        takes_budget=False,
    )


def _derived(change: Callable[[Any, int], Setup], note: str, bench: Bench) -> Method:
    """Distance-KV at the same budget, changed by `change(pattern, context)`."""
    base = _distance_kv(bench)
    return Method(lambda keep, context: change(base.setup(keep, context), context), note, base.takes_budget)


def _ablation(name: str, bench: Bench) -> Method:
    note = "an ablation of the Distance-KV pattern, not trained again"
    return _derived(lambda pattern, context: ablate(pattern, name, context), note, bench)


def _named(arguments: dict[str, Any], bench: Bench) -> Method:
    note, method = "kept counts all storage held, spare room included", arguments["pattern"]
    if method is None:
        note = f"keep is the share of tokens, before they are coded; {note}"
        return _derived(lambda pattern, _: Patched(arguments | {"pattern": pattern}), note, bench)
    if getattr(method, "needs_question", False):
        note = f"meant for --after-question; {note}"
    takes_budget = type(method).at not in (Selector.at, Codec.at)
    return Method(lambda keep, _: Patched(arguments | {"keep": keep}), note, takes_budget)


def _streaming_llm(bench: Bench) -> Method:
    def setup(keep: float | None, context: int) -> Pattern:
        # Sliding layers stay whole, so the window is what is left after them.
        least, whole = (int(p.kept_tokens(context).sum()) for p in (bench.windowed(0), bench.dense))
        heads = bench.architecture.windows.count(None) * bench.architecture.kv_heads
        return bench.windowed(max(0, math.floor(bench.budget(keep, context) * whole + 1e-6) - least) // heads)

    return Method(setup, "applied once at the boundary, with the original positions")


def _static(pattern: Pattern, origin: str, bench: Bench) -> Method:
    note = f"{origin}; applied once at the boundary"
    if pattern.scores is None:
        return Method(lambda keep, context: pattern, note, takes_budget=False)
    return Method(lambda keep, context: within(pattern, bench.budget(keep, context), context), note)


def _learned(ranking: str, origin: str, bench: Bench) -> Method:
    def fit(checkpoint: Path) -> Pattern:
        run = partial(learn, bench.model, bench.tokenizer, length=bench.length, progress=bench.progress)
        return run(ranking=ranking, held_out=0, checkpoint=checkpoint)

    return _static(bench.fitted(ranking, fit), origin, bench)


def _kvzip_ci(bench: Bench) -> Method:
    window = window_of(bench.model.config)
    pattern = bench.fitted("kvzip", lambda _: fit_kvzip(bench.model, bench.tokenizer, window))
    return _static(pattern, "head scores computed on built-in prose", bench)


METHODS: dict[str, Callable[[Bench], Method]] = {
    DENSE: _dense,
    DISTANCE_KV: _distance_kv,
    "streaming-llm": _streaming_llm,
    "duo-attention": partial(_learned, "head", "a gate per head, fitted by flexdkv's learner"),
    "moa": partial(_learned, "span", "a span per head, fitted by flexdkv's learner"),
    "kvzip-ci": _kvzip_ci,
    **{name: partial(_ablation, name) for name in ABLATIONS},
    **{name: partial(_named, arguments) for name, arguments in NAMED.items() if name != DISTANCE_KV},
}
GROUPS = {"baselines": ["streaming-llm", "duo-attention", "moa", "kvzip-ci"], "ablations": list(ABLATIONS)}


def variants_of(
    specs: Iterable[str], keeps: Sequence[float], bench: Bench, budgets: Sequence[float | str] = ()
) -> list[Variant]:
    """Dense, each of `budgets`, then each method at each of `keeps`. `NAME=SOURCE` is a pattern from a file."""
    specs, parsed = list(specs), [Budget.parse(budget) for budget in budgets]
    for keep in keeps:
        check_keep(keep)
    if not keeps and not budgets and DISTANCE_KV in specs and isinstance(bench.patterns, Library):
        budgets = ["auto"]  # what `patch(model)` gives
    keeps = keeps or [budget.amount for budget in parsed if budget.kind == "share"]
    makers = {DENSE: METHODS[DENSE]} | {f"budget={budget}": partial(_budgeted, budget) for budget in budgets}
    for spec in specs:
        name, _, source = spec.partition("=")
        if source and name in (DENSE, DISTANCE_KV):
            raise ValueError(f"choose another name than {name} for {source}; --pattern is Distance-KV's file")
        if source:
            makers[name] = partial(_static, bench.load(source), f"from {Path(source).name}")
        elif name in METHODS or name in GROUPS:
            makers = makers | {member: METHODS[member] for member in GROUPS.get(name, [name])} | makers
        else:
            raise ValueError(f"no method is called {name}; there are {', '.join([*METHODS, *GROUPS])}")
    # Fitting starts only now that all names are known to be good.
    methods = {name: make(bench) for name, make in makers.items()}
    return [
        Variant(name, keep, method)
        for name, method in methods.items()
        for keep in (sorted(set(keeps)) if keeps and method.takes_budget else [None])
    ]
