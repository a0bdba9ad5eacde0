"""What every task becomes: token ids with a boundary, and a way to judge what follows them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from flexdkv.hf.prompt import SEPARATOR, as_text, chat_text, shared_length

Metric = Callable[[str], float]  # the model's answer -> a score from 0 to 1


@dataclass(frozen=True)
class Probe:
    """One measurement. The cache is pruned after `prompt[:boundary]`.

    generate: decode up to `limit` tokens greedily, and score their text with `metric`.
    exact: 1 if greedy decoding would begin with `target`, which one forward pass tells.
    kl: the mean KL divergence from the dense model over the tokens of `target`.
    worth: how much of the context's help in predicting `target` is left, and that KL divergence too.
    """

    kind: Literal["generate", "exact", "kl", "worth"]
    prompt: list[int]
    boundary: int
    target: list[int] = field(default_factory=list)
    limit: int = 0
    metric: Metric | None = None
    needle: range | None = None  # where the answer stands in the context
    bare: list[int] = field(default_factory=list)  # for `worth`: the prompt without its context
    part: str = ""  # names its column, in a task that has several

    @property
    def tokens(self) -> int:
        return len(self.prompt) + len(self.target) + self.limit


# Probes whose contexts are prefixes of one text, so that one prefill serves them all. Tokenised on demand.
Case = Callable[[], list[Probe]]


@dataclass(frozen=True)
class Task:
    name: str
    length: int | None  # None where the data has lengths of its own
    cases: Sequence[Case]
    suite: str | None = None  # a suite's score is the mean of its categories' means
    category: str | None = None


@dataclass(frozen=True)
class Question:
    text: str
    metric: Metric
    limit: int
    prefix: str = ""  # the answer's opening words
    history: tuple[tuple[str, str], ...] = ()  # earlier turns: (question, gold answer)


def render_turns(
    tokenizer: Any,
    context: str,
    turns: Sequence[str],
    prefix: str,
    separator: str = SEPARATOR,
    chat: bool = True,
) -> tuple[list[int], int]:
    """The ids of a context and its `turns` (question, answer, ..., question), and where the context ends."""
    context, first, *later = (as_text(tokenizer, text) for text in (context, *turns))
    opening, templated = context + separator + first, chat and bool(tokenizer.chat_template)
    space = " " if chat and not templated else ""  # after the cue that stands in for a template
    later[::2] = [space + answer for answer in later[::2]]
    text = (chat_text(tokenizer, [opening, *later]) if chat else opening) + (prefix and space + prefix)
    context_end = text.index(opening.strip()) + len(context.strip())  # templates may trim a turn
    ids, before = tokenizer(
        [text, text[:context_end]], add_special_tokens=not templated, verbose=False
    ).input_ids
    return ids, min(shared_length(ids, before), len(ids) - 1)


def ask(
    tokenizer: Any,
    context: str,
    questions: Sequence[Question],
    *,
    separator: str = SEPARATOR,
    chat: bool = True,
    fit_into: int | None = None,
) -> list[Probe]:
    """Probes for questions about one context. To fit `fit_into` tokens, the context loses its middle."""
    rendered = []
    for question in questions:
        turns = [*(text for turn in question.history for text in turn), question.text]
        rendered.append(render_turns(tokenizer, context, turns, question.prefix, separator, chat))
    boundary = min(own for _, own in rendered)
    longest = max(len(ids) + question.limit for (ids, _), question in zip(rendered, questions, strict=True))
    excess = 0 if fit_into is None else max(0, longest - fit_into)
    if boundary - excess < 1:
        raise ValueError(f"no context is left beside {longest - boundary} tokens of questions and answers")
    cut = (boundary - excess) // 2
    return [
        Probe("generate", ids[:cut] + ids[cut + excess :], boundary - excess, limit=q.limit, metric=q.metric)
        for (ids, _), q in zip(rendered, questions, strict=True)
    ]
