"""The `questions` task, and budgets in an evaluation."""

import json

import pytest
import torch
from learning.learning_kit import learner_model, tiny_tokenizer
from reference import Reference
from tiny import random_pattern
from torch.nn.functional import cross_entropy, kl_div

import flexdkv
from flexdkv.evaluation import Protocol, evaluate, metrics, runner
from flexdkv.evaluation.tasks import Request, load_tasks

EAGER = Protocol(compile=False, max_new_tokens=2)


def story(number, repeats=25):
    questions = [{"question": f"Who has {number}{n}?", "answers": [f"the cat {n}", "x"]} for n in range(2)]
    return {
        "title": f"Tale {number}",
        "sections": ["The cat lives in the bus. " * repeats, "End."],
        "questions": questions,
    }


def written(tmp_path, rows):
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "q.jsonl"


def cases(path, length=1024, task="questions"):
    return [
        case()
        for case in load_tasks([f"{task}={path}"], [length], Request(tiny_tokenizer(), 8192, length))[0].cases
    ]


def test_texts_are_joined_whole_and_each_question_is_asked_once(tmp_path):
    flat = {"context": "A short one.", "question": "Who has 90?", "answer": "Nobody"}
    asked = []
    for probes in cases(
        written(tmp_path, [*map(story, range(7)), story(8, repeats=900), flat]), task="worth"
    ):
        context = tiny_tokenizer().decode(probes[0].prompt[: probes[0].boundary])
        for probe in probes:
            number = tiny_tokenizer().decode(probe.prompt[probe.boundary :]).partition("has ")[2][:2]
            assert ("A short one." if number == "90" else f"Tale {number[0]}") in context
            assert probe.tokens <= 1024 and len(probe.bare) < 100
            asked.append(number)
    assert sorted(asked) == [*(f"{x}{n}" for x in range(7) for n in range(2)), "90"]


def test_worth_and_kl_are_the_references_and_a_second_run_measures_nothing(tmp_path, monkeypatch):
    path, pattern = written(tmp_path, [story(1)]), random_pattern()
    options = {
        "tasks": [f"questions={path}"],
        "methods": ["distance-kv"],
        "lengths": [1024],
        "protocol": EAGER,
    }
    results = evaluate(learner_model(), tiny_tokenizer(), tmp_path, pattern=pattern, **options)
    losses, kls = torch.zeros(3), []
    for probe in cases(path, task="worth")[0]:
        runs = [(pattern, probe.prompt), (pattern.at(1), probe.prompt), (pattern.at(1), probe.bare)]
        logits = [
            Reference(learner_model(), own)
            .logits(torch.tensor(ids + probe.target[:-1]), [(0, min(probe.boundary, len(ids)))])[
                -len(probe.target) :
            ]
            .log_softmax(-1)
            for own, ids in runs
        ]
        losses += torch.stack([cross_entropy(x, torch.tensor(probe.target), reduction="sum") for x in logits])
        kls.append(float(kl_div(logits[0], logits[1], reduction="batchmean", log_target=True)))
    found = {(x.task.split()[-1], x.method): x for x in results}
    assert found["worth", "dense"].mean == pytest.approx(1, abs=1e-3)
    worth = float((losses[2] - losses[0]) / (losses[2] - losses[1]))
    assert found["worth", "distance-kv"].mean == pytest.approx(worth, rel=1e-2)
    assert found["KL", "distance-kv"].scores == pytest.approx(kls, abs=1e-3)
    assert len(found["F1", "distance-kv"].answers) == 2
    monkeypatch.setattr(runner, "record_context", None)
    assert evaluate(learner_model(), tiny_tokenizer(), tmp_path, pattern=pattern, **options) == results


def test_a_budget_means_what_it_does_in_patch_and_a_model_needs_no_pattern(tmp_path):
    path = written(tmp_path, [story(1, repeats=150)])
    options = {"tasks": [f"worth={path}"], "lengths": [3000], "protocol": EAGER}
    rows = {
        x.method: x for x in evaluate(learner_model(), tiny_tokenizer(), tmp_path, budget=["0.1"], **options)
    }
    probe = cases(path, 3000)[0][0]
    model = flexdkv.patch(learner_model(), budget=0.1, tokenizer=tiny_tokenizer(), compile=False)
    cache = flexdkv.prefill(model, torch.tensor([probe.prompt[: probe.boundary]]))
    assert rows["budget=0.1"].kept == cache.nbytes / cache.origin.architecture.dense_bytes(probe.boundary, 4)
    assert rows["streaming-llm"].keep == 0.1
    assert "budget=auto" in {x.method for x in evaluate(model, tiny_tokenizer(), tmp_path, **options)}


@pytest.mark.parametrize(
    ("answer", "f1"),
    [("The Old cat!", 1), ("a cat", 2 / 3), ("dog", 0), ("", 0), ("老猫", 0.8), ("old old cat", 0.8)],
)
def test_f1(answer, f1):
    assert metrics.word_f1(["old cat", "老花猫"], answer) == pytest.approx(f1)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (story(1) | {"questions": "Who?"}, "line 1: `questions` must be a list"),
        (story(1) | {"questions": [{"question": "Who?"}]}, "line 1: no `answers`"),
        ({"question": "Who?", "answers": "x"}, "line 1: no `context`"),
        (story(1, repeats=900), "no text of"),
    ],
)
def test_bad_files(tmp_path, row, cause):
    with pytest.raises(ValueError, match=cause):
        cases(written(tmp_path, [row]))
