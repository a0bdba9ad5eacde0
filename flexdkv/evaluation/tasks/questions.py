"""People's questions about the user's own texts: the context's worth, KL, and the F1 of generated answers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from flexdkv.evaluation import metrics
from flexdkv.evaluation.probes import Probe, Question, Task, ask, render_turns
from flexdkv.evaluation.tasks.request import Request
from flexdkv.evaluation.tasks.rows import Row, read_rows
from flexdkv.hf.prompt import SEPARATOR, shared_length
from flexdkv.learning.text import encode
from flexdkv.printing import one_line

_BRIEFLY = " Answer in a few words."
_LIMIT = 32  # tokens of a generated answer
_ROOM = 160  # tokens of a length that are left for the chat template, a question and its answer
_FULL = 0.9  # a context is closed once it has this share of the length
_NO_CONTEXT = "(The text is missing.)"


class Text(NamedTuple):
    body: str
    questions: list[Row]


def load(request: Request, *, generating: bool) -> Task:
    name = "questions" if generating else "worth"
    if request.source is None:
        raise ValueError(f"the {name} task needs your file: --task {name}=FILE.jsonl")
    contexts = list(_joined(request, _texts(read_rows(request.source))))[: request.samples]
    if not contexts:
        raise ValueError(f"no text of {request.source} fits the length {request.length} beside a question")
    cases = [partial(_probes, request, context, generating) for context in contexts]
    for case in cases:  # a bad row should stop the run now, not hours into it
        case()
    return Task(one_line(request.source.name), request.length, cases)


def _texts(rows: Iterator[Row]) -> list[Text]:
    """A row is a text with its `questions`, or one question with its `context`."""
    by_body: dict[str, list[Row]] = {}
    for row in rows:
        title = [row.text("title")] if row.fields.get("title") else []
        body = SEPARATOR.join([*title, *row.texts("context", "sections")])
        listed = row.fields.get("questions", [row.fields])
        if not isinstance(listed, list) or not listed or not all(isinstance(x, dict) for x in listed):
            raise row.error("`questions` must be a list of objects, each with `question` and `answers`")
        by_body.setdefault(body, []).extend(Row(fields, row.place) for fields in listed)
    return [Text(*pair) for pair in by_body.items()]


def _joined(request: Request, texts: list[Text]) -> Iterator[Text]:
    """Whole texts in a seeded order, joined up to the length. Full contexts come first; too long a text is left out."""
    room = request.length - _ROOM
    request.rng("questions").shuffle(texts)
    unfilled: list[tuple[int, Text]] = []
    for text in texts:
        if (size := len(encode(request.tokenizer, text.body[: 64 * request.length])) + 2) > room:
            continue
        if (
            place := next((i for i, (used, _) in enumerate(unfilled) if used + size <= room), None)
        ) is not None:
            used, other = unfilled.pop(place)
            size, text = (
                used + size,
                Text(other.body + SEPARATOR + text.body, other.questions + text.questions),
            )
        if size >= _FULL * room:
            yield text
        else:
            unfilled.append((size, text))
    yield from (text for _, text in sorted(unfilled, key=lambda pair: -pair[0]))


def _probes(request: Request, text: Text, generating: bool) -> list[Probe]:
    tokenizer, answers = request.tokenizer, [row.texts("answers", "answer") for row in text.questions]
    questions = [
        Question(row.text("question") + _BRIEFLY, partial(metrics.word_f1, own), _LIMIT)
        for row, own in zip(text.questions, answers, strict=True)
    ]
    probes = []
    for row, question, own, asked in zip(
        text.questions, questions, answers, ask(tokenizer, text.body, questions), strict=True
    ):
        bare, answered = (render_turns(tokenizer, _NO_CONTEXT, [question.text], x)[0] for x in ("", own[0]))
        # The answer's first token may take in the end of the prompt.
        shared = shared_length(bare, answered)
        prompt = asked.prompt[: len(asked.prompt) - (len(bare) - shared)]
        forced = Probe("worth", prompt, asked.boundary, answered[shared:], bare=bare[:shared])
        if (tokens := max(forced.tokens, asked.tokens)) > request.window:
            raise row.error(f"prompt and answer take {tokens} tokens; the model has {request.window}")
        probes += [forced, replace(asked, part="F1")] if generating else [forced]
    return probes
