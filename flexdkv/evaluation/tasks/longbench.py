"""LongBench, with lm-eval's templates, limits and metrics, split before the question."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from flexdkv.evaluation.probes import Case, Question, Task, ask
from flexdkv.evaluation.tasks.request import Request, require
from flexdkv.evaluation.tasks.rows import Row, read_rows

_FEW_SHOT = ("trec", "lsht", "triviaqa", "samsum")  # scored on their first line
_CODE = ("lcc", "repobench-p")
NAMES = (
    *("narrativeqa", "qasper", "multifieldqa_en", "multifieldqa_zh"),
    *("hotpotqa", "2wikimqa", "musique", "dureader"),
    *("gov_report", "qmsum", "multi_news", "vcsum"),
    *_FEW_SHOT,
    *("passage_count", "passage_retrieval_en", "passage_retrieval_zh"),
    *_CODE,
)


def load(name: str, request: Request) -> Task:
    require("LongBench", "lm_eval", "jieba", "fuzzywuzzy", "rouge")
    from lm_eval import tasks

    config = tasks.manager.load_yaml(Path(tasks.__file__).with_name("longbench") / f"{name}.yaml")
    cases = [
        _case(name, config, row, request) for row in islice(_rows(name, config, request), request.samples)
    ]
    return Task(f"longbench:{name}", None, cases, "longbench")


def split_prompt(template: str, row: Row) -> tuple[str, str]:
    """The text before the boundary, and the text after it."""
    if "answer_prefix" in row.fields:  # the copy on the Hub, whose fields already hold the template
        return row.text("context"), (row.fields.get("question") or "") + (row.fields["answer_prefix"] or "")
    before, after = template.split("{{context}}")
    lead, slot, tail = after.partition("{{question}}")
    if not slot:
        return before + row.text("context"), after
    cut = max(lead.rfind("\n"), 0)  # the question's line starts with its label
    return before + row.text("context") + lead[:cut], lead[cut:] + row.text("input", "question") + tail


def _rows(name: str, config: dict[str, Any], request: Request) -> Iterator[Row]:
    if request.source is not None:
        return read_rows(request.source / f"{name}.jsonl" if request.source.is_dir() else request.source)
    from datasets import load_dataset

    rows = load_dataset(config["dataset_path"], config["dataset_name"], split=config["test_split"])
    return (Row(fields, f"LongBench {name}, row {index}") for index, fields in enumerate(rows, 1))


def _case(name: str, config: dict[str, Any], row: Row, request: Request) -> Case:
    context, text = split_prompt(config["doc_to_text"], row)
    answers = row.get("answers")  # as they are: a gold answer may be blank
    if not (isinstance(answers, list) and all(isinstance(answer, str) for answer in answers)):
        raise row.error("`answers` must be a list of texts")
    gold = {"answers": answers, "all_classes": row.texts("all_classes") if name in ("trec", "lsht") else None}
    score = partial(_score, config["process_results"], gold, name in _FEW_SHOT)
    question = Question(text, score, config["generation_kwargs"]["max_gen_toks"])
    # The templates end in their own cue for the answer, so a model without a chat template needs no other.
    chat = name not in _FEW_SHOT + _CODE and bool(request.tokenizer.chat_template)
    return partial(
        ask, request.tokenizer, context, [question], separator="", chat=chat, fit_into=request.length
    )


def _score(
    metric: Callable[..., dict[str, float]], gold: dict[str, Any], first_line: bool, answer: str
) -> float:
    return metric(gold, [answer.lstrip("\n").partition("\n")[0] if first_line else answer])["score"]
