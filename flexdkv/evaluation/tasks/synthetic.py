"""Tasks that need no data set: the needle grid, and KL divergence on text."""

from functools import partial

from flexdkv.evaluation.probes import Probe, Task, render_turns
from flexdkv.evaluation.tasks.request import Request
from flexdkv.files import read_text
from flexdkv.learning.documents import Fact, Writer
from flexdkv.learning.text import encode, held_out_text
from flexdkv.learning.wording import TEST
from flexdkv.printing import one_line

NEEDLES = 10  # in one context, one in each tenth of it
PASSAGES, PASSAGE_TOKENS = 4, 48  # scored at the end of one context, each behind a boundary of its own
_USUAL_SAMPLES = 10
_ROOM_FOR_TURNS = 128


def needles(request: Request, *, second_turn: bool = False) -> Task:
    text = _filler(request)
    cases = [partial(_needle_probes, request, text, index, second_turn) for index in _indices(request)]
    return Task(_named("needles-turn-2" if second_turn else "needles", request), request.length, cases)


def divergence(request: Request) -> Task:
    text = _filler(request)
    cases = [partial(_passage_probes, request, text, index) for index in _indices(request)]
    return Task(_named("kl", request), request.length, cases)


def _needle_probes(request: Request, text: str, index: int, second_turn: bool) -> list[Probe]:
    writer, rng = Writer(request.tokenizer), request.rng("needles", index)
    document = writer.document(text, request.length - _ROOM_FOR_TURNS, NEEDLES, TEST, rng)
    probes = []
    for fact in document.facts:
        other = rng.choice([other for other in document.facts if other is not fact])
        history = [other.question, f"{other.lead} {other.value}."] if second_turn else []
        question, target = _question(writer, history, fact)
        probes.append(
            Probe("exact", document.ids + question, len(document.ids), target, needle=fact.value_tokens)
        )
    return probes


def _question(writer: Writer, history: list[str], fact: Fact) -> tuple[list[int], list[int]]:
    """The tokens from the boundary to the answer's opening words, and those of the value."""
    target = writer.ask(fact).answer
    turns, answer = [*history, fact.question], f"{fact.lead} {fact.value}"
    ids, boundary = render_turns(writer.tokenizer, "Text", turns, answer)
    return ids[boundary : -len(target)], ids[-len(target) :]


def _passage_probes(request: Request, text: str, index: int) -> list[Probe]:
    ids = Writer(request.tokenizer).filler(text, request.length, request.rng("kl", index))
    # The token at the boundary is the first to read the pruned cache, so the passage starts after it.
    boundaries = [len(ids) - 1 - count * PASSAGE_TOKENS for count in range(1, PASSAGES + 1)]
    return [Probe("kl", ids[: start + 1], start, ids[start + 1 :][:PASSAGE_TOKENS]) for start in boundaries]


def _filler(request: Request) -> str:
    if request.length < 512:
        raise ValueError(f"the needle and KL tasks need a length of 512 or more, not {request.length}")
    if request.source is None:
        return held_out_text()
    text = read_text(request.source)
    # Going round a short text would turn prediction into copying.
    if (tokens := len(encode(request.tokenizer, text[: 64 * request.length]))) < request.length:
        raise ValueError(f"{request.source} has {tokens} tokens, fewer than the length {request.length}")
    return text


def _indices(request: Request) -> range:
    return range(request.samples or _USUAL_SAMPLES)


def _named(task: str, request: Request) -> str:
    return task if request.source is None else f"{task}={one_line(request.source.name)}"
