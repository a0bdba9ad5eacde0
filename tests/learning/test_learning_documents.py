import random

import pytest
from learning_kit import tiny_tokenizer

from flexdkv.hf.prompt import render
from flexdkv.learning import text
from flexdkv.learning.documents import Writer
from flexdkv.learning.wording import HELD_OUT, TEST, TRAINING


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("book", [TRAINING, HELD_OUT, TEST])
def test_answers_stand_where_their_sources_point(chat, book):
    tokenizer = tiny_tokenizer(chat)
    writer, rng = Writer(tokenizer), random.Random(0)
    document = writer.document(text.held_out_text(), 2000, 10, book, rng, clear_end=500)
    assert len(document.ids) == 2000
    assert len({fact.lead for fact in document.facts}) == 10
    assert document.facts[-1].start < 1600
    for fact in document.facts:
        assert (
            tokenizer.decode(document.ids[fact.start : fact.value_tokens.stop])
            == f" {fact.lead} {fact.value}"
        )
        assert tokenizer.decode(writer.ask(fact).answer) == f" {fact.value}"
        assert tokenizer.decode(writer.ask(fact, restate=False).answer).strip() == fact.value
    for question in [*map(writer.ask, document.facts), writer.copy(document, 100, 200, rng)]:
        assert [document.ids[source] for source in question.sources] == question.answer


@pytest.mark.parametrize("chat", [True, False])
def test_a_document_and_question_read_as_one_rendered_prompt(chat):
    tokenizer = tiny_tokenizer(chat)
    writer = Writer(tokenizer)
    document = writer.document(text.REPEATED_SENTENCE, 400, 4, TRAINING, random.Random(0))
    fact, body = document.facts[0], tokenizer.decode(document.ids[len(writer.opening) :])
    expected, _ = render(tokenizer, body, fact.question, f"{'' if chat else ' '}{fact.lead} {fact.value}")
    assert tokenizer.decode(document.ids + writer.ask(fact).ids) == tokenizer.decode(expected)


def test_held_out_material_is_not_training_material():
    books = (TRAINING, HELD_OUT, TEST)
    for parts in ([key for book in books for key in book.keys], [w.lead for b in books for w in b.wordings]):
        assert len(set(parts)) == len(parts)
    held_out = set(text.held_out_text().split("\n\n"))
    assert len(held_out) > 1000
    assert not any(held_out & set(filler.split("\n\n")) for filler in text.training_texts()[:2])


def test_own_text_is_split_or_refused():
    words = " ".join(map(str, range(2000)))
    learned, held_out = text.split_own_text(tiny_tokenizer(), [words, "the end"], 500)
    assert learned + held_out == f"{words}\n\nthe end"
    assert len(held_out) == pytest.approx(len(learned) / 4, abs=2)
    with pytest.raises(ValueError, match="needs 1000"):
        text.split_own_text(tiny_tokenizer(), ["too short"], 500)
