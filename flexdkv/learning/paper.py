"""The recipe of the Distance-KV paper (arXiv 2609.32663): one gate per query head and bin, one budget."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor, nn

from flexdkv.learning.branches import Branches
from flexdkv.learning.documents import Fact
from flexdkv.learning.gates import OPEN_SHIFT, group_union, hard_concrete, open_probability, top_k
from flexdkv.learning.recipe import Workshop
from flexdkv.learning.retrieval import retrieval_profile, run_dense
from flexdkv.learning.wording import PAPER_KEYS, PAPER_PARTS, PAPER_QUESTIONS, PAPER_SHAPES
from flexdkv.pattern import Pattern

STEPS, RELAXED_STEPS = 44, 16
ROUNDS, NEEDLES = 4, 4
_MANIFESTS = list(product(PAPER_SHAPES, PAPER_QUESTIONS))  # of one round


def initial_log_alpha(retrieval: Tensor) -> Tensor:
    probability = torch.sigmoid(torch.logit(torch.tensor(0.7)) + 6 * (retrieval - retrieval.mean()))
    return torch.logit(probability, eps=0.001) - OPEN_SHIFT


def penalty_weight(step: int) -> float:
    return 0.5 * min(1, (step + 1) / 4)


def manifest(bins: int, rng: random.Random) -> list[list[int]]:
    """Every bin, shuffled into contexts of four; the last context is topped up with other bins."""
    order = rng.sample(range(bins), bins)
    contexts = [order[start : start + NEEDLES] for start in range(0, bins, NEEDLES)]
    contexts[-1] += rng.sample(sorted(set(order) - set(contexts[-1])), NEEDLES - len(contexts[-1]))
    return contexts


@dataclass(frozen=True)
class _Plan:
    """One context, which is written out only when it is needed."""

    name: tuple[int, int, int]  # round, manifest, place in the manifest
    bins: list[int]
    repeats: list[int]  # how often each of `bins` occurs in the manifest


class _State(nn.Module):
    retrieval: Tensor

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.zeros(shape))
        self.register_buffer("retrieval", torch.zeros(shape))


class PaperRecipe:
    def __init__(self, shop: Workshop, texts: Sequence[str], ratio: float, steps: int) -> None:
        blank = shop.blank
        assert blank.architecture
        if not 0 < ratio <= 1:
            raise ValueError(
                f"ratio is the share of query-head bins kept, above 0 and at most 1, not {ratio}"
            )
        # The farthest bin takes part only if the documents fill it.
        self.bins = (shop.length - blank.sink - blank.recent) // blank.block
        if self.bins < NEEDLES:
            raise ValueError(f"the paper's recipe needs at least {NEEDLES} whole bins, not {self.bins}")
        self.shop, self.texts, self.ratio, self.steps = shop, texts, ratio, steps
        self.state = _State((blank.layers, blank.architecture.query_heads, blank.bins))
        self.optimizer = torch.optim.AdamW(self.state.parameters(), lr=0.01, weight_decay=0)
        self.rounds = [self._plan_round(index) for index in range(ROUNDS)]
        for plan in self.rounds[0][:: len(self.rounds[0]) // len(_MANIFESTS)]:
            self._write(plan)  # refuses a block too narrow for a needle now, not an hour from now

    def start(self) -> None:
        plans, sightings = self.shop.team.share([plan for plans in self.rounds for plan in plans]), []
        for done, plan in enumerate(plans, 1):
            _, seen = run_dense(self._branches(plan), self.shop.blank)
            sightings += [one._replace(weight=1 / n) for one, n in zip(seen, plan.repeats, strict=True)]
            self.shop.progress("Scoring retrieval", done, len(plans))
        everyone = (one for part in self.shop.team.gather(sightings) for one in part)
        retrieval = retrieval_profile(everyone, self.shop.blank.bins)
        assert retrieval is not None
        self.state.load_state_dict({"retrieval": retrieval, "log_alpha": initial_log_alpha(retrieval)})

    def losses(self, step: int) -> Iterator[Tensor]:
        shop, log_alpha, plans = self.shop, self.state.log_alpha, self.rounds[step % ROUNDS]
        hard = self.pattern().bits if step >= RELAXED_STEPS else None
        needles_in = Counter(where for plan in plans for where in plan.bins)
        for plan in shop.team.share(plans):
            gates = hard_concrete(log_alpha, shop.uniform(log_alpha.shape, "gates", step, plan.name))
            outcome = self._branches(plan).run(shop.blank, group_union(gates, shop.blank.kv_heads), hard)
            yield outcome.losses @ torch.tensor([1 / (self.bins * needles_in[where]) for where in plan.bins])
        if shop.team.leads:
            yield penalty_weight(step) * open_probability(log_alpha).mean()

    def update(self, step: int) -> None:
        nn.utils.clip_grad_norm_(self.state.parameters(), 1.0)
        self.optimizer.step()

    def pattern(self) -> Pattern:
        """Top-K at the run's own ratio. A KV head scores as its best query head, which is the same union."""
        blank, probability = self.shop.blank, open_probability(self.state.log_alpha.detach())
        return replace(
            blank,
            bits=group_union(top_k(probability, self.ratio), blank.kv_heads),
            scores=probability.unflatten(1, (blank.kv_heads, -1)).amax(2),
            retrieval=self.state.retrieval.clone(),
        )

    def _plan_round(self, index: int) -> list[_Plan]:
        plans = []
        for number in range(len(_MANIFESTS)):
            contexts = manifest(self.bins, self.shop.rng("manifest", index, number))
            count = Counter(where for bins in contexts for where in bins)
            plans += [
                _Plan((index, number, i), bins, [count[b] for b in bins]) for i, bins in enumerate(contexts)
            ]
        return plans

    def _branches(self, plan: _Plan) -> Branches:
        ids, facts = self._write(plan)
        questions = [self.shop.writer.ask(fact, restate=False) for fact in facts]
        return Branches(self.shop.model, self.shop.recordings[ids], len(ids), questions)

    def _write(self, plan: _Plan) -> tuple[list[int], list[Fact]]:
        shop, blank, rng = self.shop, self.shop.blank, self.shop.rng("context", plan.name)
        shape, question = _MANIFESTS[plan.name[1]]
        ids, facts = shop.writer.filler(rng.choice(self.texts), shop.length, rng), []
        margin = blank.block // 8
        for where, key, value in zip(
            plan.bins, rng.sample(PAPER_KEYS, NEEDLES), _values(shape, rng), strict=True
        ):
            parts = (f'\nThe value of "{key}" is "', value, '".\n')
            size = len(shop.writer.line(*parts, 0)[0])
            if size > blank.block - 2 * margin:
                raise ValueError(
                    f"a needle of {size} tokens and its margins need a block above {blank.block}"
                )
            end = shop.length - blank.recent - where * blank.block
            start = rng.randint(end - blank.block + margin, end - margin - size)
            ids[start : start + size], value_tokens = shop.writer.line(*parts, start)
            facts.append(Fact(question.format(key, PAPER_SHAPES[shape]), "", value, start, value_tokens))
        return ids, facts


def _values(shape: str, rng: random.Random) -> list[str]:
    """Four values of three parts each, with no part used twice."""
    if shape == "numeric":
        groups = [f"{number:03}" for number in rng.sample(range(1000), 3 * NEEDLES)]
        columns = [groups[part::3] for part in range(3)]
    else:
        columns = [rng.sample(pool, NEEDLES) for pool in PAPER_PARTS]
    return [" ".join(parts) for parts in zip(*columns, strict=True)]
