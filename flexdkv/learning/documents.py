"""Documents with facts hidden in them, and the branches that can follow a cut through one."""

import random
from dataclasses import dataclass
from typing import Any

from flexdkv.hf.prompt import render, shared_length
from flexdkv.learning.text import encode, excerpt
from flexdkv.learning.wording import COPY_REQUESTS, Phrasebook

_COPY_CUE, _COPY_ANSWER = 6, 12  # tokens of a passage that are given, and that must follow
_SENTENCE_SEARCH = 32  # tokens that a fact may move to land between sentences


@dataclass(frozen=True)
class Question:
    """Tokens that follow the boundary; the model must predict the last `len(sources)`."""

    ids: list[int]
    sources: list[int]  # where each answer token stands in the document

    @property
    def answer(self) -> list[int]:
        return self.ids[-len(self.sources) :]


@dataclass(frozen=True)
class Fact:
    question: str
    lead: str
    value: str
    start: int  # token positions in the document
    value_tokens: range


@dataclass(frozen=True)
class Document:
    ids: list[int]
    facts: list[Fact]

    def facts_within(self, start: int, stop: int) -> list[Fact]:
        return [fact for fact in self.facts if start <= fact.start and fact.value_tokens.stop <= stop]


class Writer:
    """Writes documents and questions in one tokenizer's tokens and chat format."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        one, other = (render(tokenizer, word, "?")[0] for word in ("Alpha", "Omega"))
        self.opening = one[: shared_length(one, other)]  # what the chat template puts before the user's text

    def filler(self, text: str, length: int, rng: random.Random) -> list[int]:
        return (self.opening + excerpt(self.tokenizer, text, length, rng))[:length]

    def document(
        self, text: str, length: int, facts: int, book: Phrasebook, rng: random.Random, clear_end: int = 0
    ) -> Document:
        """`length` tokens of `text`, with a fact in each of `facts` equal stretches before the clear end."""
        filler = self.filler(text, length, rng)
        ids, planted, used = list(self.opening), [], len(self.opening)
        stretch = max(0, length - clear_end - used) / facts
        keys, wordings = rng.sample(book.keys, len(book.keys)), rng.sample(book.wordings, len(book.wordings))
        for index in range(facts):
            # A key comes round again only in very long documents, and then with another wording.
            key, wording = (
                keys[index % len(keys)],
                wordings[(index % len(keys) + index // len(keys)) % len(wordings)],
            )
            place = len(self.opening) + int((index + rng.random()) * stretch)
            cut = self._sentence_end(filler, used + max(0, place - len(ids)))
            ids += filler[used:cut]
            used = cut
            lead, value = wording.lead.format(key), wording.value(rng)
            line, value_tokens = self.line(f" {lead}", f" {value}", ".", len(ids))
            planted.append(Fact(wording.question.format(key), lead, value, len(ids), value_tokens))
            ids += line
        ids = (ids + filler[used:])[:length]
        return Document(ids, [fact for fact in planted if fact.value_tokens.stop <= length])

    def line(self, before: str, value: str, after: str, start: int) -> tuple[list[int], range]:
        """The tokens of a line, and the positions of its value once the line stands at `start`."""
        lead, through = encode(self.tokenizer, before), encode(self.tokenizer, before + value)
        ids = encode(self.tokenizer, before + value + after)
        return ids, range(start + shared_length(lead, through), start + len(through))

    def ask(self, fact: Fact, restate: bool = True) -> Question:
        """The question about a fact. The answer restates the fact's lead, or is the bare value."""
        lead = fact.lead if restate else ""
        prompt, full = (
            self._turn(fact.question, lead),
            self._turn(fact.question, f"{lead} {fact.value}".strip()),
        )
        count = len(full) - shared_length(prompt, full)
        # Aligned at the end, since a leading space can change how the first word splits.
        sources = [max(fact.value_tokens.stop - count + i, fact.value_tokens.start) for i in range(count)]
        return Question(full, sources)

    def copy(self, document: Document, start: int, stop: int, rng: random.Random) -> Question | None:
        """A request to go on with a passage from between `start` and `stop`, if one fits there."""
        size = _COPY_CUE + _COPY_ANSWER
        if stop - start < size:
            return None
        first = rng.randint(start, stop - size)
        ids = self._turn(rng.choice(COPY_REQUESTS), "") + document.ids[first : first + size]
        return Question(ids, list(range(first + _COPY_CUE, first + size)))

    def _turn(self, question: str, answer: str) -> list[int]:
        space = " " if answer and not self.tokenizer.chat_template else ""
        ids, boundary = render(self.tokenizer, "Text", question, space + answer)
        return ids[boundary:]

    def _sentence_end(self, ids: list[int], position: int) -> int:
        for end in range(max(position, 1), min(position + _SENTENCE_SEARCH, len(ids))):
            if self.tokenizer.decode(ids[end - 1 : end]).endswith((".", "\n")):
                return end
        return position
