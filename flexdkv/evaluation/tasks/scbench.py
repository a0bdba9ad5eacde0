"""SCBench's multi-turn protocol: one pruning after the shared context, and gold answers in the history.

The instructions are our own, so scores compare between methods here, but not with published ones.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download

from flexdkv.evaluation import metrics
from flexdkv.evaluation.probes import Case, Question, Task, ask
from flexdkv.evaluation.tasks.request import Request, require
from flexdkv.evaluation.tasks.rows import Row, read_rows

MAX_TURNS = 5


class Kind(NamedTuple):
    metric: Callable[..., float]
    limit: int
    instruction: str


_BRIEF = "Reply with the answer alone."
_KINDS = {
    "kv": Kind(metrics.found_verbatim, 150, _BRIEF),
    "prefix_suffix": Kind(metrics.found_verbatim, 150, _BRIEF),
    "vt": Kind(metrics.share_found, 30, "List the names alone."),
    "repoqa": Kind(metrics.closest_function, 1024, "Copy the function so described into a code block."),
    "qa_eng": Kind(metrics.any_found, 40, _BRIEF),
    "qa_chn": Kind(metrics.character_f1, 40, "请只给出简短的答案。"),
    "choice_eng": Kind(metrics.chosen_option, 40, "Reply with the letter of the right option."),
    "many_shot": Kind(metrics.any_found, 10, _BRIEF),
    "summary": Kind(metrics.rouge_lsum, 200, ""),
    "mf": Kind(metrics.first_number, 5, "Reply with the number alone."),
    "passkey": Kind(metrics.first_number, 15, "Reply with the number alone."),
}
# In these two sets, each turn names its kind.
_MIXED_LIMITS = {"summary_with_needles": {"summary": 800}, "repoqa_and_kv": {"kv": 80}}
CATEGORIES = {
    **dict.fromkeys(("kv", "prefix_suffix", "vt"), "string retrieval"),
    **dict.fromkeys(("repoqa", "qa_eng", "qa_chn", "choice_eng"), "semantic retrieval"),
    **dict.fromkeys(("many_shot", "summary", "mf"), "global"),
    **dict.fromkeys(_MIXED_LIMITS, "multi-task"),
}


def load(name: str, request: Request) -> Task:
    require("SCBench", "rouge_score", "nltk")
    file, source = f"scbench_{name}.jsonl", request.source
    if source is None:
        source = Path(hf_hub_download("microsoft/SCBench", f"data/{file}", repo_type="dataset"))
    rows = islice(read_rows(source / file if source.is_dir() else source), request.samples)
    return Task(
        f"scbench:{name}", None, [_case(name, row, request) for row in rows], "scbench", CATEGORIES[name]
    )


def _case(name: str, row: Row, request: Request) -> Case:
    listed = row.get("multi_turns")
    if not (isinstance(listed, list) and listed and all(isinstance(turn, dict) for turn in listed)):
        raise row.error("`multi_turns` must be a list of objects")
    turns = [Row(turn, f"{row.place}, turn {index}") for index, turn in enumerate(listed, 1)]
    questions: list[Question] = []
    history: list[tuple[str, str]] = []
    for turn in turns[:MAX_TURNS]:
        kind_name = turn.text("task").removeprefix("scbench_") if name in _MIXED_LIMITS else name
        if kind_name not in _KINDS:
            raise turn.error(f"unknown task {kind_name!r}")
        metric, limit, instruction = _KINDS[kind_name]
        lines, answers = [turn.text("input")], turn.texts("answer")
        if metric is metrics.chosen_option:
            options = turn.texts("options")
            lines += [f"{chr(ord('A') + index)}. {option}" for index, option in enumerate(options)]
            metric = partial(metric, options)
        elif metric is metrics.closest_function:
            metric = partial(metric, [other.texts("answer")[0] for other in turns])
        text = "\n".join([*lines, instruction]).strip()
        limit = _MIXED_LIMITS.get(name, {}).get(kind_name, limit)
        questions.append(Question(text, partial(metric, answers), limit, history=tuple(history)))
        history.append((text, ", ".join(answers)))
    context = ", ".join(row.texts("context", "input"))  # one set's context is a list of numbers
    return partial(ask, request.tokenizer, context, questions, fit_into=request.length)
