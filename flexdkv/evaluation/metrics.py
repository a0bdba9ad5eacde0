"""Scores from 0 to 1 for an answer, given its references."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

# Latin, Greek and Cyrillic. Other scripts put no spaces between words, or join particles to them.
_LETTER = "[a-zA-Z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f\u1e00-\u1fff]"
_UNSPACED = "[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"


def any_found(references: Sequence[str], answer: str) -> float:
    return float(share_found(references, answer) > 0)


def share_found(references: Sequence[str], answer: str) -> float:
    answer = folded(answer)
    return sum(_occurs(folded(reference), answer) for reference in references) / len(references)


def found_verbatim(references: Sequence[str], answer: str) -> float:
    return float(any(_occurs(reference, answer) for reference in references))


def exact(references: Sequence[str], answer: str) -> float:
    """Equal, but for case, spacing and a closing full stop."""
    return float(folded(answer).rstrip(".") in {folded(reference).rstrip(".") for reference in references})


def first_number(references: Sequence[str], answer: str) -> float:
    found, wanted = (re.search(r"\d+(\.\d+)?", text) for text in (answer, references[0]))
    return float(bool(found and wanted and float(found[0]) == float(wanted[0])))


def character_f1(references: Sequence[str], answer: str) -> float:
    """F1 over letters and digits, for languages that put no spaces between words."""
    return _best_f1(*(Counter(filter(str.isalnum, folded(text))) for text in (answer, *references)))


def word_f1(references: Sequence[str], answer: str) -> float:
    """SQuAD's F1 over words, without English articles. Each Chinese, Japanese or Thai character is a word."""

    def words(text: str) -> Counter[str]:
        plain = "".join(x for x in folded(text) if unicodedata.category(x)[0] != "P")
        return Counter(x for x in re.sub(_UNSPACED, r" \g<0> ", plain).split() if x not in ("a", "an", "the"))

    return _best_f1(*map(words, (answer, *references)))


def rouge_lsum(references: Sequence[str], answer: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeLsum"]).score_multi(list(references), answer)["rougeLsum"].fmeasure


def chosen_option(options: Sequence[str], references: Sequence[str], answer: str) -> float:
    """Whether the answer names the right option: by the first lone option letter, or else by its text."""
    letters = "".join(chr(ord("A") + index) for index in range(len(options)))
    # A capital that begins a sentence, as in "A letter arrives", is a word.
    if letter := re.search(rf"\b[{letters}]\b(?! (?!is\b)[a-z])", answer):
        return float(letter[0] in references or options[letters.index(letter[0])] in references)
    return any_found([option for option in options if option in references] or references, answer)


def closest_function(candidates: Sequence[str], references: Sequence[str], answer: str) -> float:
    """Whether, by BLEU, the answer's code is closest to the reference of all candidates, at 0.8 or more."""
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    fenced = re.search(r"```[^\n]*\n(.*?)(?:```|\Z)", answer, re.DOTALL)
    words, smoothing = (fenced[1] if fenced else answer).split(), SmoothingFunction().method4
    bleu = {code: sentence_bleu([code.split()], words, smoothing_function=smoothing) for code in candidates}
    return float(bleu[references[0]] == max(bleu.values()) >= 0.8)


def _best_f1(given: Counter[str], *wanted: Counter[str]) -> float:
    return max(2 * (given & own).total() / max(1, given.total() + own.total()) for own in wanted)


def _occurs(reference: str, answer: str) -> bool:
    """Whether it stands in the answer whole: 205 is not in 4205, 1,205 or 205.5, nor "art" in "party"."""
    before = after = ""
    if re.match(_LETTER, reference):
        before = f"(?<!{_LETTER})"
    elif digits := re.match(r"\d+", reference):
        before = r"(?<!\d)(?<!\d\.)" + (r"(?<!\d,)" if len(digits[0]) == 3 else "")
    if re.match(_LETTER, reference[-1:]):
        after = f"(?!{_LETTER})"
    elif reference[-1:].isdecimal():
        after = r"(?!\d|\.0*[1-9]|,\d{3}(?!\d))"
    return re.search(before + re.escape(reference) + after, answer) is not None


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
