"""RULER, from lm-eval's generators, split before the question.

The generators are called directly: lm-eval's task loader would always make 500 samples, and would load
the tokenizer again with `trust_remote_code=True`.
"""

import contextlib
import io
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from flexdkv.evaluation import metrics
from flexdkv.evaluation.probes import Case, Question, Task, ask, render_turns
from flexdkv.evaluation.tasks.request import Request, require
from flexdkv.learning.text import encode

# haystack, type of key, type of value, then how many: keys, values for each, keys asked
_NEEDLE_TASKS = {
    "niah_single_1": ("repeat", "words", "numbers", 1, 1, 1),
    "niah_single_2": ("essay", "words", "numbers", 1, 1, 1),
    "niah_single_3": ("essay", "words", "uuids", 1, 1, 1),
    "niah_multikey_1": ("essay", "words", "numbers", 4, 1, 1),
    "niah_multikey_2": ("needle", "words", "numbers", 1, 1, 1),
    "niah_multikey_3": ("needle", "uuids", "uuids", 1, 1, 1),
    "niah_multivalue": ("essay", "words", "numbers", 1, 4, 1),
    "niah_multiquery": ("essay", "words", "numbers", 4, 1, 4),
}
LIMITS = dict.fromkeys(_NEEDLE_TASKS, 128) | {"vt": 30, "cwe": 120, "fwe": 50, "qa_1": 32, "qa_2": 32}
OFFLINE = ("niah_single_1", "niah_multikey_2", "niah_multikey_3", "vt", "cwe", "fwe")
_USUAL_SAMPLES = 500
# lm-eval's generators never return if their smallest sample does not fit, so these leave it ample room.
_SHORTEST, _SOLVED_EXAMPLE = 1024, 500
_PLAIN_ENGLISH = "The river runs past the old mill, and the road turns back toward the hills."


def load(name: str, request: Request) -> Task:
    require("RULER", "lm_eval", "wonderwords", "nltk")
    if request.length < (shortest := _scaled(_SHORTEST, request.tokenizer)):
        raise ValueError(f"RULER needs a length of {shortest} or more, not {request.length}")
    if request.source is not None:
        raise ValueError("RULER makes its own samples, so it takes no file")
    # The generators count neither the chat template nor, in some tasks, the answer and its opening words.
    uncounted = len(render_turns(request.tokenizer, "", ["?"], "")[0]) + 64
    length = min(request.length, request.window - uncounted)
    with _seeded(request.rng("ruler", name).getrandbits(32)):
        rows = _generate(name, request.tokenizer, length, request.samples or _USUAL_SAMPLES)
    return Task(f"ruler:{name}", request.length, [_case(name, row, request) for row in rows], "ruler")


def _case(name: str, row: dict[str, Any], request: Request) -> Case:
    text, is_qa = row["input"], name.startswith("qa_")
    # QA repeats its first line before the question; elsewhere the question is the last line.
    separator = "\n\n" if is_qa else "\n"
    cut = text.rindex(separator + (text.partition("\n")[0] if is_qa else ""))
    context = f"{row['input_example']}\n{text[:cut]}" if "input_example" in row else text[:cut]
    score = partial(_score, is_qa, row["outputs"])
    question = Question(text[cut + len(separator) :], score, LIMITS[name], row["gen_prefix"])
    return partial(ask, request.tokenizer, context, [question], separator=separator, fit_into=request.window)


def _score(any_suffices: bool, references: list[str], answer: str) -> float:
    """RULER's own rule, kept so that scores compare with published ones: a part of a word counts too."""
    found = [metrics.folded(reference) in metrics.folded(answer) for reference in references]
    return float(any(found)) if any_suffices else sum(found) / len(found)


def _generate(name: str, tokenizer: Any, length: int, count: int) -> list[dict[str, Any]]:
    size = {"max_seq_length": length, "num_samples": count}
    if name in _NEEDLE_TASKS:
        from lm_eval.tasks.ruler import niah_utils

        haystack, key, value, keys, values, asked = _NEEDLE_TASKS[name]
        return niah_utils.generate_samples(
            niah_utils.get_haystack(haystack),
            tokenizer,
            template=niah_utils.TEMPLATE,
            type_haystack=haystack,
            type_needle_k=key,
            type_needle_v=value,
            num_needle_k=keys,
            num_needle_v=values,
            num_needle_q=asked,
            **size,
        )
    if name == "vt":
        from lm_eval.tasks.ruler.vt_utils import sys_vartrack_w_noise_random as track

        solved = track(
            tokenizer, num_samples=1, max_seq_length=_scaled(_SOLVED_EXAMPLE, tokenizer), incremental=5
        )[0]
        return track(tokenizer, icl_example=solved, **size)
    if name == "cwe":
        from lm_eval.tasks.ruler import cwe_utils

        cwe_utils.RNG.seed(random.getrandbits(32))
        return cwe_utils.sys_word_pair_random(tokenizer=tokenizer, **size)
    if name == "fwe":
        from lm_eval.tasks.ruler.fwe_utils import sys_kwext

        return sys_kwext(tokenizer, **size)
    from lm_eval.tasks.ruler import qa_utils

    questions, documents = qa_utils.read_squad() if name == "qa_1" else qa_utils.read_hotpotqa()
    return qa_utils.generate_samples(tokenizer, documents, questions, length, min(count, len(questions)))


def _scaled(tokens: int, tokenizer: Any) -> int:
    """`tokens`, or more for a tokenizer that cuts English finer than usual."""
    per_character = len(encode(tokenizer, _PLAIN_ENGLISH)) / len(_PLAIN_ENGLISH)
    return round(tokens * max(1, 3.5 * per_character))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The generators draw from the global random states, and print as they go."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
