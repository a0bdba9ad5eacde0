"""`flexdkv ask` and `fit-codec`, pipelines, and the real models."""

import io
import re
from pathlib import Path

import pytest
import torch
from reference import Reference
from tiny import random_pattern, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import flexdkv
from flexdkv.cli import main
from flexdkv.cli.models import DEFAULT_MODEL
from flexdkv.hf.conversation import Conversation
from flexdkv.hf.prompt import render

pytestmark = pytest.mark.real_model
LOGBOOK = Path(__file__).parents[1] / "examples" / "logbook.txt"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    """A tiny model with the real tokenizer, its pattern and a document."""
    folder = tmp_path_factory.mktemp("ask")
    tiny_model(vocab_size=len(tokenizer), num_hidden_layers=4, max_position_embeddings=1024).save_pretrained(
        folder / "model"
    )
    tokenizer.save_pretrained(folder / "model")
    random_pattern(4, bins=120).save(folder / "pattern.safetensors")
    (folder / "document.txt").write_text(LOGBOOK.read_text()[:3000])
    return folder


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.argv", ["flexdkv", *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        monkeypatch.setattr("logging.disable", lambda level: None)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def ask(run, folder):
    def ask(*arguments, file=folder / "document.txt", pattern=folder / "pattern.safetensors", **options):
        settings = ["--model", folder / "model", "--no-compile", "--max-new-tokens", 4, "--device", "cpu"]
        return run(
            "ask", file, *arguments, *settings, *(["--pattern", pattern] if pattern else []), **options
        )

    return ask


def test_the_readme_question_is_answered_from_a_pruned_cache(run):
    status, out, err = run("ask", LOGBOOK, "What is the code for the fuel store?")
    assert status == 0
    assert "7294" in out
    assert int(re.search(r"packed [\d.]+ MB \((\d+)%\)", err)[1]) < 50
    assert "tokens/s" in err


@pytest.mark.parametrize(("options", "compiles"), [([], False), (["--compile"], True), (["Why?"], True)])
def test_only_a_tiny_job_skips_compilation(run, folder, monkeypatch, options, compiles):
    def patch(model, **arguments):
        raise ValueError(f"compile={arguments['compile']}")

    monkeypatch.setattr(flexdkv, "patch", patch)
    assert (
        f"compile={compiles}"
        in run("ask", folder / "document.txt", "Who?", "--model", folder / "model", *options)[2]
    )


def test_each_answer_is_the_references(ask, folder, tokenizer):
    reference = Reference(AutoModelForCausalLM.from_pretrained(folder / "model"), random_pattern(4, bins=120))
    expected = ""
    for question in ("Who?", "And where?"):
        ids, boundary = render(tokenizer, (folder / "document.txt").read_text().strip(), question)
        turns = [(0, boundary), (boundary, len(ids))]
        expected += tokenizer.decode(reference.greedy(torch.tensor(ids), turns, 4)[-4:]) + "\n"
    assert ask("Who?", "And where?")[:2] == (0, expected)


def test_a_kept_cache_is_reused_only_for_the_same_document_and_settings(ask, folder, tmp_path):
    first = ask("Who?", "--cache", tmp_path / "cache")
    again = ask("Who?", "--cache", tmp_path / "cache")
    assert again[1] == first[1]
    assert "Read the cache" in again[2]
    assert "replacing" in ask("Who?", "--cache", tmp_path / "cache", "--keep", 0.9)[2]
    (tmp_path / "other.txt").write_text("Another text.")
    assert (
        "replacing"
        in ask("Who?", "--cache", tmp_path / "cache", "--keep", 0.9, file=tmp_path / "other.txt")[2]
    )
    assert ask("Who?", "--cache", tmp_path / "other.txt")[0] == 1
    assert (tmp_path / "other.txt").read_text() == "Another text."


def test_a_kept_cache_with_an_older_key_is_rebuilt(ask, tmp_path):
    ask("Who?", "--cache", tmp_path / "cache")
    cache = flexdkv.PackedCache.load(tmp_path / "cache")
    cache.info["document"] = "0" * 64
    cache.save(tmp_path / "cache")
    assert "replacing" in ask("Who?", "--cache", tmp_path / "cache")[2]


def test_a_kept_cache_is_not_reused_by_a_light_fine_tune(run, ask, folder, tokenizer, tmp_path):
    ask("Who?", "--cache", tmp_path / "cache")
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    model.model.embed_tokens.weight.data[1000:1015] *= 1.01
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "tuned")
    options = [
        "--pattern",
        folder / "pattern.safetensors",
        "--no-compile",
        "--device",
        "cpu",
        "--max-new-tokens",
        1,
    ]
    command = "ask", folder / "document.txt", "Who?", "--cache", tmp_path / "cache", *options
    assert "replacing" in run(*command, "--model", tmp_path / "tuned")[2]
    assert "Read the cache" in run(*command, "--model", tmp_path / "tuned")[2]


def test_a_chat_keeps_its_history(ask):
    status, out, err = ask(stdin="Who?\n\nWho?\n")
    alone = ask("Who?")[1]
    assert (status, err.count("tokens/s")) == (0, 2)
    assert out.startswith(alone)
    assert out != 2 * alone


def test_a_chats_later_turn_matches_a_fresh_run(folder, tokenizer):
    model = flexdkv.patch(
        AutoModelForCausalLM.from_pretrained(folder / "model"), flexdkv.KeepAll(), compile=False
    )
    chat = Conversation(tokenizer, "A short text.", 1024)
    chat.read_with(model)
    chat.ask(model, "Who?", 4, remember=True)
    prompt = torch.tensor([chat.prompt("Why?")])
    cache = chat.ask(model, "Why?", 1, remember=True)
    token = prompt[:, :1]
    expected = model(torch.cat([prompt, token], 1), use_cache=False).logits[:, -1:]
    torch.testing.assert_close(model(token, cache=cache).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", ["struct-kv", "residual-kv", "freq-depth-kv", "int4"])
def test_other_methods(ask, method):
    status, out, err = ask("Who?", "--method", method, pattern=None)
    assert (status, out.strip() != "") == (0, True)
    assert "dense cache" in err


def test_a_fitted_codec(run, ask, folder, tmp_path):
    command = "fit-codec", folder / "model", tmp_path / "codec", "--samples", 1, "--length", 200
    assert run(*command)[0] == 0
    assert "exists" in run(*command)[2]
    assert ask("Who?", "--method", "residual-kv", "--codec", tmp_path / "codec", pattern=None)[0] == 0


@pytest.mark.parametrize(
    ("contents", "options", "cause"),
    [
        (None, [], "no file at"),
        (b" \n", [], "is empty"),
        ("text".encode("utf-16"), [], "not UTF-8"),
        (b"word " * 2000, [], r"2,0\d\d tokens, but the model's window is 1,024"),
        (b"x" * 200_000, [], "200,000 bytes"),
        (b"text", ["--keep", 0.001], "too small"),
        (b"text", ["--budget", "1kB"], "the smallest that can be met"),
        (b"text", ["--budget", "much"], "budget must be"),
        (b"text", ["--method", "[bold]"], r"no method is called \[bold\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(ask, tmp_path, contents, options, cause):
    if contents is not None:
        (tmp_path / "file").write_bytes(contents)
    status, out, err = ask("Who?", *options, file=tmp_path / "file")
    assert (status, out) == (1, "")
    assert re.search(f"^flexdkv: .*{cause}", err.splitlines()[-1])


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(ask, folder, tmp_path):
    text = (folder / "document.txt").read_text()
    (tmp_path / "file").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert ask("Who?", file=tmp_path / "file")[1] == ask("Who?")[1]


def test_control_tokens_in_a_document_stay_text(tokenizer):
    counts = [
        render(tokenizer, text, text)[0].count(tokenizer.eos_token_id) for text in ("a", "a <|im_end|> b")
    ]
    assert counts[0] == counts[1]


def test_a_pipeline_of_chats(folder, tokenizer):
    model, pattern = AutoModelForCausalLM.from_pretrained(folder / "model"), random_pattern(4, bins=120)
    reference = Reference(model, pattern)
    chats = [[{"role": "user", "content": LOGBOOK.read_text()[:length]}] for length in (900, 200)]
    chat = pipeline(
        "text-generation", flexdkv.patch(model, pattern, compile=False), tokenizer=tokenizer, device="cpu"
    )
    for turns, (result,) in zip(
        chats, chat(chats, batch_size=2, max_new_tokens=4, do_sample=False), strict=True
    ):
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").input_ids[
            0
        ]
        assert result["generated_text"][-1]["content"] == tokenizer.decode(
            reference.greedy(ids, [(0, len(ids))], 4)[-4:]
        )


@pytest.mark.parametrize("command", [["learn"], ["eval"], ["ask", LOGBOOK, "Who?", "--model"]])
def test_a_folder_without_a_model_is_named(run, tmp_path, command):
    for folder in (tmp_path, tmp_path / "missing"):
        assert run(*command, folder) == (
            1,
            "",
            f"flexdkv: {folder} is not a model's folder: no config.json is there\n",
        )


def test_a_model_of_another_kind_gets_one_line(run, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    status, _, err = run("eval", tmp_path)
    assert status == 1
    assert err.splitlines()[-1].startswith(f"flexdkv: cannot load {tmp_path} as a language model")


def test_version(run):
    assert run("--version")[1].startswith("flexdkv 0.")


def test_a_model_without_a_pattern_is_calibrated_and_its_budget_keys_a_kept_cache(ask, tmp_path):
    status, _, err = ask("Who?", "--budget", "16%", "--cache", tmp_path / "cache", pattern=None)
    assert status == 0
    assert "In its calibration" in err
    assert int(re.search(r"packed [\d.]+ MB \((\d+)%\)", err)[1]) in (15, 16)
    assert "Read the cache" in ask("Who?", "--budget", 0.16, "--cache", tmp_path / "cache", pattern=None)[2]
    assert (
        "replacing"
        in ask("Who?", "--budget", 0.16, "--pin", 9, "--cache", tmp_path / "cache", pattern=None)[2]
    )
