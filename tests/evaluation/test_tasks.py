"""Loaders, on small files of our own in each data set's layout."""

import json
import random
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
from learning.learning_kit import tiny_tokenizer

from flexdkv.evaluation import metrics
from flexdkv.evaluation.probes import Question, ask, render_turns
from flexdkv.evaluation.tasks import Request, load_tasks, longbench, ruler, scbench
from flexdkv.hf.prompt import render


def load(spec, length=1024, samples=None, chat=True):
    return load_tasks([str(spec)], [length], Request(tiny_tokenizer(chat), 8192, length, samples))


def halves(probe, chat=True):
    decode = tiny_tokenizer(chat).decode
    return decode(probe.prompt[: probe.boundary]), decode(probe.prompt[probe.boundary :])


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("chat", [True, False])
def test_one_turn_is_rendered_as_the_library_renders_it(chat):
    tokenizer = tiny_tokenizer(chat)
    assert render_turns(tokenizer, "The code is 4.", ["Which?"], "") == render(
        tokenizer, "The code is 4.", "Which?"
    )


def test_an_overlong_context_loses_its_middle():
    question = Question("Which?", len, 10)
    (probe,) = ask(tiny_tokenizer(), "START" + "#" * 500 + "END", [question], fit_into=100)
    context, rest = halves(probe)
    assert probe.tokens == 100
    assert "START#" in context and context.endswith("#END") and rest.startswith("\n\nWhich?")


@pytest.mark.parametrize("chat", [True, False])
def test_needles_cover_every_depth_and_stand_where_they_say(chat):
    first, second = (load(name, 2048, 1, chat)[0].cases[0]() for name in ("needles", "needles-turn-2"))
    decode = tiny_tokenizer(chat).decode
    assert len(first) >= 9
    for tenth, (probe, later) in enumerate(zip(first, second, strict=True)):
        assert tenth <= 10 * probe.needle.start / probe.boundary < tenth + 1.5
        assert decode(probe.prompt[probe.needle.start : probe.needle.stop]) == decode(probe.target)
        assert decode(probe.target) not in halves(probe, chat)[1]
        assert (later.target, halves(later, chat)[0]) == (probe.target, halves(probe, chat)[0])
        assert halves(later, chat)[1].count("<|assistant|>" if chat else "Answer:") == 2


def test_kl_reads_the_users_text_and_refuses_too_little(tmp_path):
    (tmp_path / "book.txt").write_text(" ".join(map(str, range(2000))))
    for probe in load(f"kl={tmp_path / 'book.txt'}")[0].cases[0]():
        numbers = list(map(int, tiny_tokenizer().decode(probe.prompt + probe.target).split()[-30:-1]))
        assert all((b - a) % 2000 == 1 for a, b in pairwise(numbers))
    (tmp_path / "note.txt").write_text("Too short.")
    with pytest.raises(ValueError, match="fewer than the length 1024"):
        load(f"kl={tmp_path / 'note.txt'}")


ROWS = [
    {"context": "Café\u2028prices", "question": "How much?", "answers": ["1.50"]},
    {"context": "Other", "question": "Who?", "answers": ["Ann", "Bo"], "metric": "all", "max_new_tokens": 5},
    {"context": "Café\u2028prices", "question": "Where?", "answers": ["Zoë"], "answer_prefix": "At"},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        json.dumps(ROWS, indent=2),
        LINES.replace('"answers": ["1.50"]', '"Answer": 1.50, "metric": null').replace(": 5", ": 5.0"),
    ],
)
def test_own_files_as_people_save_them(tmp_path, text):
    (tmp_path / "mine.jsonl").write_bytes(text.encode())
    (price, place), (names,) = (case() for case in load(tmp_path / "mine.jsonl")[0].cases)
    assert halves(price)[0] == halves(place)[0] == "<|user|>\nCafé\u2028prices"
    assert halves(place)[1].endswith("<|assistant|>\nAt")
    assert (price.metric("It is 1.50."), price.metric("1.5"), place.metric("ZOE\u0308's")) == (1, 0, 1)
    assert (names.metric("bo"), names.limit) == (0.5, 5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"context": "c", "question": "q"', "not valid JSON"),
        ('{"context": "c", "query": "q", "answers": ["a"]}', "no `question`; the row has context, query"),
        ('{"context": "c", "question": "q", "answers": [""]}', "`answers` is empty"),
        ('{"context": "c", "question": "q", "answers": [NaN]}', "`answers` must be text, not NaN"),
        ('{"context": "c", "question": "q", "answers": "a", "answers": "b"}', "a field appears twice"),
        ('{"context": "\\ud83d", "question": "q", "answers": "a"}', "`context` holds half of a character"),
        ('{"context": "c", "question": "q", "answers": "a", "metric": "f1"}', "`metric` must be one of"),
        ('{"context": "c", "question": "q", "answers": "a", "max_new_tokens": -1}', "`max_new_tokens` must"),
        (json.dumps({"context": "#" * 9000, "question": "q", "answers": "a"}), "prompt and answer take"),
        ('"just text"', "each row must be a JSON object"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, line, message):
    (tmp_path / "mine.jsonl").write_text(f"{json.dumps(ROWS[0])}\n\n{line}\n")
    with pytest.raises(ValueError, match=f"line 3: {message}"):
        load(tmp_path / "mine.jsonl")


@pytest.mark.parametrize(
    ("metric", "references", "answer", "score"),
    [
        (metrics.exact, ["New York"], " new  york.\n", 1),
        (metrics.exact, ["York"], "New York", 0),
        (metrics.found_verbatim, ["aB3"], "ab3", 0),
        *((metrics.any_found, ["205"], x, 0) for x in ("4205", "2057", "1,205", "0.205", "205.5", "205,000")),
        *((metrics.any_found, ["205"], x, 1) for x in ("4205 or 205.", "(205)", "205km", "205.0", "是205号")),
        (metrics.any_found, ["2"], "1,2,3", 1),
        (metrics.any_found, ["北京"], "在北京市", 1),
        (metrics.share_found, ["art", "Éva", "C++"], "A party for éva's C++17", 2 / 3),
        (metrics.found_verbatim, ["205"], "4205", 0),
        (partial(ruler._score, False), ["205", "ab", "c"], "4205 AB", 2 / 3),
        (metrics.first_number, ["12"], "12.0, not 7", 1),
        (metrics.first_number, ["12"], "7, not 12", 0),
        (metrics.character_f1, ["北京大学"], "在北京。", 4 / 7),
    ],
)
def test_metrics(metric, references, answer, score):
    assert metric(references, answer) == pytest.approx(score)


@pytest.mark.parametrize(
    ("answer", "score"), [("B.", 1), ("A dog, so B", 1), ("A is right", 0), ("the dog", 1), ("", 0)]
)
def test_an_option_is_chosen_by_letter_or_text(answer, score):
    assert metrics.chosen_option(["cat", "dog"], ["dog"], answer) == score


def test_scbench_asks_in_turns_after_gold_answers(tmp_path):
    pytest.importorskip("rouge_score")
    add, sub = (
        f"def {name}(a, b):\n    total = a {sign} b\n    return total"
        for name, sign in (("add", "+"), ("sub", "-"))
    )
    answers = {"vt": ["AB", "CD"], "mf": 42, "choice_eng": "dog", "qa_chn": "北京", "repoqa": add}
    mixed = {"summary_with_needles": ("summary", "passkey"), "repoqa_and_kv": ("kv", "repoqa")}
    for name in scbench.CATEGORIES:
        kinds = mixed.get(name, (name, name))
        golds = [sub if name == "repoqa" else "gold one", answers.get(kinds[1], "71 gold")]
        turns = [
            {"input": f"Turn {number}?", "answer": gold, "task": f"scbench_{kind}", "options": ["cat", "dog"]}
            for number, (kind, gold) in enumerate(zip(kinds, golds, strict=True))
        ]
        context = {"context": [3, 42]} if name == "mf" else {"input": "3, 42"}
        write_rows(tmp_path / f"scbench_{name}.jsonl", {"id": 0, **context, "multi_turns": turns})

    tasks = load(f"scbench={tmp_path}", 4096)
    assert len(tasks) == 12
    for task in tasks:
        first, second = task.cases[0]()
        assert halves(first)[0] == halves(second)[0] == "<|user|>\n3, 42"
        assert "Turn 1?" not in halves(first)[1]
        assert (
            f"<|assistant|>\n{sub if task.name == 'scbench:repoqa' else 'gold one'}\n<|user|>\nTurn 1?"
            in halves(second)[1]
        )
        name = task.name.removeprefix("scbench:")
        gold = answers.get(mixed.get(name, (name, name))[1], "71 gold")
        assert (second.metric(str(gold)), second.metric(f"```python\n{sub}\n```")) == (1, 0), name


def test_longbench_splits_every_template_before_the_question(tmp_path):
    pytest.importorskip("lm_eval")
    golds = {"passage_retrieval_en": "Paragraph 7", "passage_retrieval_zh": "段落7"}
    for name in longbench.NAMES:
        row = {
            "context": "CONTEXT",
            "input": "QUERY",
            "answers": [golds.get(name, "7")],
            "all_classes": ["7", "8"],
        }
        write_rows(tmp_path / f"{name}.jsonl", row)
    tasks = load(f"longbench={tmp_path}", 4096)
    assert len(tasks) == 21
    asked = templated = 0
    for task in tasks:
        (probe,) = task.cases[0]()
        context, question = halves(probe)
        assert "CONTEXT" in context and "QUERY" not in context and "{{" not in context + question
        assert (probe.metric("7"), probe.metric("nothing")) == (pytest.approx(1), 0), task.name
        asked, templated = asked + ("QUERY" in question), templated + ("<|user|>" in context)
    assert (asked, templated) == (16, 15)

    split = {"context": "Read. CONTEXT", "question": " QUERY", "answer_prefix": " So:", "answers": ["7"]}
    (task,) = load(f"longbench:triviaqa={write_rows(tmp_path / 'split.jsonl', split)}")
    (probe,) = task.cases[0]()
    assert halves(probe) == ("Read. CONTEXT", " QUERY So:")
    assert probe.metric("\n7\nand a second line") == 1


@pytest.fixture
def ruler_data(tmp_path, monkeypatch):
    """Stands in for everything that lm-eval would download: sentence splitter, essays and QA sets."""
    pytest.importorskip("lm_eval")
    (tmp_path / "tokenizers" / "punkt_tab").mkdir(parents=True)
    monkeypatch.setattr("nltk.data.path", [str(tmp_path)])
    from lm_eval.tasks.ruler import niah_utils, prepare_niah, qa_utils

    essay, haystack = ("An old story goes on. " * 2000).split(), niah_utils.get_haystack
    monkeypatch.setattr(niah_utils, "get_haystack", lambda kind: essay if kind == "essay" else haystack(kind))
    monkeypatch.setattr(prepare_niah, "cached_sent_tokenize", lambda text: text.split(". "))
    documents = [f"House {number} is painted shade {number * 7}." for number in range(200)]
    questions = [{"query": "Which shade is house 9?", "outputs": ["shade 63", "unsaid"], "context": [9]}] * 2
    for reader in ("read_squad", "read_hotpotqa"):
        monkeypatch.setattr(qa_utils, reader, lambda: (questions, documents))


def test_ruler_splits_all_thirteen_tasks_before_the_question(ruler_data):
    state = random.getstate()
    tasks = load("ruler", 3072, 1)
    assert random.getstate() == state
    assert len(tasks) == 13
    for task in tasks:
        (probe,) = task.cases[0]()
        context, question = halves(probe)
        assert probe.metric(context) == 1 and probe.metric(question) == 0, task.name
        assert len(question) < 400 and ("?" in question or "Find all" in question), task.name
        assert 1500 < probe.boundary < 3072


@pytest.mark.parametrize("name", ruler.OFFLINE)
def test_more_ruler_samples_extend_fewer(ruler_data, name):
    request = Request(tiny_tokenizer(), 8192, 3072, 1)
    one, two = (ruler.load(name, replace(request, samples=count)).cases for count in (1, 2))
    assert one[0]()[0].prompt == two[0]()[0].prompt != two[1]()[0].prompt
