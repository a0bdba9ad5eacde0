"""The user's own questions: JSON Lines of context, question and answers."""

from functools import partial

from flexdkv.evaluation import metrics
from flexdkv.evaluation.probes import Probe, Question, Task, ask
from flexdkv.evaluation.tasks.request import Request
from flexdkv.evaluation.tasks.rows import Row, read_rows
from flexdkv.printing import one_line

_METRICS = {"any": metrics.any_found, "all": metrics.share_found, "exact": metrics.exact}
_DEFAULT_LIMIT = 32
_MOST_CHARACTERS_PER_TOKEN = 64


def load(request: Request) -> Task:
    assert request.source is not None
    by_context: dict[str, list[Row]] = {}
    for row in read_rows(request.source):
        by_context.setdefault(row.text("context"), []).append(row)
    cases = [partial(_probes, request, *group) for group in by_context.items()][: request.samples]
    for case in cases:  # a bad row should stop the run now, not hours into it
        case()
    return Task(one_line(request.source.name), None, cases)


def _probes(request: Request, context: str, rows: list[Row]) -> list[Probe]:
    questions = [_question(row) for row in rows]
    for row, question in zip(rows, questions, strict=True):
        if len(context) + len(question.text) > _MOST_CHARACTERS_PER_TOKEN * request.window:
            raise row.error(f"the text is far longer than the model's window of {request.window} tokens")
    probes = ask(request.tokenizer, context, questions)
    for row, probe in zip(rows, probes, strict=True):
        if probe.tokens > request.window:
            raise row.error(f"prompt and answer take {probe.tokens} tokens; the model has {request.window}")
    return probes


def _question(row: Row) -> Question:
    metric = row.text("metric") if row.fields.get("metric") else "any"
    if metric not in _METRICS:
        raise row.error(f"`metric` must be one of {', '.join(_METRICS)}, not {metric!r}")
    # Data frames write a column of whole numbers with gaps as 32.0.
    limit = str(row.fields.get("max_new_tokens") or _DEFAULT_LIMIT).removesuffix(".0")
    if not (limit.isdecimal() and len(limit) < 10 and int(limit)):
        raise row.error(f"`max_new_tokens` must be a whole number above 0, not {limit[:40]}")
    prefix = row.text("answer_prefix") if row.fields.get("answer_prefix") else ""
    score = partial(_METRICS[metric], row.texts("answers", "answer"))
    return Question(row.text("question"), score, int(limit), prefix)
