import io

import pytest

from flexdkv.evaluation.methods import Method, Variant
from flexdkv.evaluation.plots import budget_figure, needle_figure
from flexdkv.evaluation.probes import Task
from flexdkv.evaluation.results import Needle, Outcome, suite_means, task_results
from flexdkv.evaluation.tables import markdown

ODD_NAME = r"_a|<b>$\c{$"
VARIANTS = [Variant("dense", None, Method(None)), Variant(ODD_NAME, 0.2, Method(None))]


def results_of(task, scores, needles=None):
    needles = needles or [None] * len(scores)
    outcomes = [Outcome("score", [1.0, x], [1.0, 0.2], [], n) for x, n in zip(scores, needles, strict=True)]
    return task_results(task, VARIANTS, outcomes)


def test_a_cell_holds_the_mean_and_wilsons_interval():
    table = markdown(results_of(Task("mine", None, []), [1.0] * 8 + [0.0] * 2), {}, False)
    assert "mine (n=10)" in table
    assert "| 80 (49-94)" in table


def test_a_suite_is_the_mean_of_its_categories():
    tasks = [Task(name, None, [], "suite", name[0]) for name in ("a1", "a2", "b1")]
    scores = ([1.0] * 4, [0.0] * 2, [0.0, 0.5])
    results = [result for task, own in zip(tasks, scores, strict=True) for result in results_of(task, own)]
    dense, pruned = suite_means(tasks, results)
    assert (dense.mean, pruned.mean, pruned.count) == (1, pytest.approx(0.375), 8)


def test_the_grid_averages_by_depth_and_marks_protected_needles():
    needles = [Needle(0.02, 20, 980), Needle(0.55, 550, 450), Needle(0.58, 580, 420), Needle(0.95, 950, 50)]
    results = results_of(Task("needles", 1000, []), [0.0, 1.0, 0.0, 1.0], needles)
    axes = needle_figure(results, "", sink=16, recent=64).axes[0]
    assert axes.images[0].get_array()[1].compressed().tolist() == [0, 0.5, 1]
    assert [label.get_text() for label in axes.get_xticklabels() if "*" in label.get_text()] == ["95*"]


def test_a_name_brings_no_control_code_or_line_into_the_table():
    table = markdown(results_of(Task("a\x1b[2J\n# b", 1000, []), [1.0]), {"m\x9b": "from \x07\u2028x"}, False)
    assert table.replace("\n", "").isprintable()
    assert r"a\\x1b\[2J # b (n=1)" in table


def test_users_names_stay_text():
    results = results_of(Task(ODD_NAME, 1000, []), [1.0], [Needle(0.5, 500, 500)])
    assert markdown(results, {}, False).count(r"\_a\|\<b\>\$\\c{\$") == 2
    figure = budget_figure(results, ODD_NAME)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["dense", ODD_NAME]
    for drawn in (figure, needle_figure(results, ODD_NAME, 0, 0)):
        drawn.savefig(io.BytesIO())  # would raise if the name were parsed as mathematics
