"""Runs every Python example in the README and the docs, and checks their commands, links and layers."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from flexdkv.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "patterns" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.real_model
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=page_name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_commands_use_options_that_exist(page):
    commands = typer.main.get_command(app).commands
    for line in "".join(blocks(page, "sh|bash|console")).replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^|[ /])flexdkv (\w.*)", line):
            name, *words = shlex.split(found[1], comments=True)
            known = {
                option
                for parameter in commands[name].params
                for option in (*parameter.opts, *parameter.secondary_opts)
            }
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known | {
                "--help"
            }, line


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_imports_go_down_the_table_of_folders():
    folders = re.findall(r"^\| `(\w+)/` ", (ROOT / "docs" / "design.md").read_text(), re.MULTILINE)
    assert set(folders) == {path.parent.name for path in ROOT.glob("flexdkv/*/__init__.py")}
    for depth, folder in enumerate(folders):
        for path in (ROOT / "flexdkv" / folder).rglob("*.py"):
            imported = set(re.findall(r"(?:from|import) flexdkv(?:\.| import )(\w+)", path.read_text()))
            assert not imported & set(folders[:depth]), path
