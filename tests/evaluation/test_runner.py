"""The runner against the dense reference, and its promises: equal bytes, one prefill, resuming, sharding."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from learning.learning_kit import learner_model, tiny_tokenizer
from peft import LoraConfig, get_peft_model
from reference import Reference
from tiny import random_ids, random_pattern
from torch.nn.functional import kl_div

import flexdkv
from flexdkv.evaluation import Protocol, evaluate, methods, runner
from flexdkv.evaluation.journal import Journal
from flexdkv.evaluation.kvzip import head_scores
from flexdkv.evaluation.methods import Bench, variants_of
from flexdkv.evaluation.probes import Probe
from flexdkv.methods.named import NAMED

EAGER = Protocol(compile=False)
CONTEXT = 200


def make_runner(folder, names, keep=(0.3,), protocol=EAGER, model=None, pattern=None):
    bench = Bench(
        model or learner_model(), tiny_tokenizer(), pattern or random_pattern(), 320, folder, lambda *_: None
    )
    return runner.Runner(bench, variants_of(names, keep, bench), Journal(folder), protocol)


@pytest.fixture
def prefills(monkeypatch):
    """The length of each dense prefill that the runner makes."""
    lengths, record = [], runner.record_context
    monkeypatch.setattr(
        runner,
        "record_context",
        lambda model, ids, queries: lengths.append(ids.shape[1]) or record(model, ids, queries),
    )
    return lengths


@pytest.mark.parametrize("cache_bytes", [1e9, 0])
def test_every_row_matches_the_reference(tmp_path, prefills, cache_bytes):
    # The question is longer than sink plus recent window, so it would be pruned if it counted as a turn.
    ids, model = random_ids(CONTEXT + 40)[0], learner_model()
    prompt, protocol = ids.tolist(), replace(EAGER, cache_bytes=cache_bytes)
    run = make_runner(tmp_path, ["distance-kv", "streaming-llm", "shuffled"], protocol=protocol)
    references = [Reference(model, variant.setup(CONTEXT)) for variant in run.variants]
    greedy = [reference.greedy(ids, [(0, CONTEXT)], 4)[len(ids) :].tolist() for reference in references]
    assert len(set(map(tuple, greedy))) > 2

    probes = [
        Probe("generate", prompt, CONTEXT, limit=4),
        Probe("exact", prompt, CONTEXT, greedy[1]),
        Probe("kl", prompt[:181], 180, prompt[181:190]),
    ]
    texts, exact, kl = ([entry.value for entry in entries] for entries in run.run(probes))
    assert texts == [tiny_tokenizer().decode(tokens) for tokens in greedy]
    assert exact == [float(tokens == greedy[1]) for tokens in greedy]
    logits = [
        Reference(model, v.setup(180)).logits(ids[:189], [(0, 180)])[180:].log_softmax(-1)
        for v in run.variants
    ]
    wanted = [float(kl_div(own, logits[0], reduction="batchmean", log_target=True)) for own in logits]
    assert kl == pytest.approx(wanted, abs=1e-3)
    assert prefills == [CONTEXT]


def test_after_the_question_is_what_plain_generate_gives(tmp_path):
    ids = random_ids(CONTEXT)
    patched = flexdkv.patch(learner_model(), random_pattern().at(0.3, CONTEXT), compile=False)
    plain = patched.generate(ids, max_new_tokens=6, do_sample=False)[0, CONTEXT:].tolist()
    run = make_runner(tmp_path, ["distance-kv"], protocol=replace(EAGER, after_question=True))
    prompt, wrong_start = ids[0].tolist(), [plain[0] + 1, *plain[1:]]
    probes = [
        Probe("generate", prompt, 150, limit=6),
        *(Probe("exact", prompt, 150, x) for x in (plain, wrong_start)),
    ]
    assert [entries[1].value for entries in run.run(probes)] == [tiny_tokenizer().decode(plain), 1, 0]


def test_a_coded_pattern_runs_beside_the_patterns(tmp_path):
    prompt = random_ids(CONTEXT + 9)[0].tolist()
    run = make_runner(tmp_path, ["distance-kv-int8", "distance-kv"])
    dense, rounded, plain = run.run([Probe("kl", prompt[: CONTEXT + 1], CONTEXT, prompt[CONTEXT + 1 :])])[0]
    assert dense.value == pytest.approx(0, abs=1e-6)
    assert rounded.value != plain.value
    assert rounded.value == pytest.approx(plain.value, rel=0.1)


@pytest.mark.parametrize("name", ["struct-kv", "struct-kv-full-prefill", "residual-kv", "freq-depth-kv"])
@torch.no_grad()
def test_a_named_method_scores_what_its_users_get(tmp_path, name):
    ids, context, model = random_ids(706), 700, learner_model(num_hidden_layers=6)
    dense = model(ids[:, :-1]).logits[0, context:].log_softmax(-1)
    flexdkv.patch(model, **NAMED[name], compile=False)
    cache = flexdkv.prefill(model, ids[:, :context])
    kept = cache.nbytes / cache.origin.architecture.dense_bytes(context, 4)
    steps = torch.cat([model(token, cache=cache).logits[0] for token in ids[:, context:-1].split(1, 1)])
    wanted = kl_div(steps.log_softmax(-1), dense, reduction="batchmean", log_target=True)

    run, prompt = make_runner(tmp_path, [name], (), model=flexdkv.unpatch(model)), ids[0].tolist()
    (_, entry), *_ = run.run([Probe("kl", prompt[: context + 1], context, prompt[context + 1 :])])
    assert entry == pytest.approx((kept, float(wanted)), rel=0.02)


@pytest.mark.parametrize("sliding", [False, True])
def test_all_methods_take_the_same_bytes(tmp_path, monkeypatch, sliding):
    fits, learn = [], methods.learn
    monkeypatch.setattr(
        methods, "learn", lambda *a, **k: fits.append(k["ranking"]) or learn(*a, **k, documents=1, steps=3)
    )
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
    model = learner_model("ministral", **layers) if sliding else learner_model()
    for _ in range(2):
        variants = make_runner(
            tmp_path, ["distance-kv", "baselines", "ablations"], [0.7], model=model
        ).variants
    assert fits == ["head", "span"]  # the second time, they come from the folder
    dense, *pruned = (int(variant.setup(300).kept_tokens(300).sum()) for variant in variants)
    assert len(pruned) == 9
    assert all(0 <= 0.7 * dense - tokens < 64 for tokens in pruned)  # to within one bin of one head


def test_without_a_budget_baselines_match_the_pattern(tmp_path):
    fixed = replace(random_pattern(), scores=None)
    _, ours, streaming = make_runner(tmp_path, ["distance-kv", "streaming-llm"], (), pattern=fixed).variants
    assert torch.equal(ours.setup(CONTEXT).bits, fixed.bits)
    assert streaming.setup(CONTEXT).kept_share(CONTEXT) == pytest.approx(
        fixed.kept_share(CONTEXT), abs=1 / CONTEXT
    )


def test_the_journal_resumes_and_knows_what_changed(tmp_path, prefills):
    def measure(**changes):
        run = make_runner(tmp_path, ["distance-kv"], **changes)
        return [
            run.run([Probe("generate", random_ids(210, seed=s)[0].tolist(), CONTEXT + s, limit=3)])
            for s in (0, 1)
        ]

    first = measure()
    journal = tmp_path / "journal-0.jsonl"
    journal.write_bytes(journal.read_bytes()[:-5])  # as a kill in mid-write leaves it
    assert measure() == first
    assert measure() == first
    assert prefills == [200, 201, 201]
    assert measure(pattern=random_pattern(seed=1)) != first
    assert measure(model=learner_model(seed=1)) != first


def test_the_journal_tells_adapters_and_stop_tokens_apart(tmp_path, prefills):
    config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = get_peft_model(learner_model(), config, "first")
    model.add_adapter("second", config)

    def measure(adapter):
        model.set_adapter(adapter)
        run = make_runner(tmp_path, [], model=flexdkv.unpatch(model))
        return run.run([Probe("generate", random_ids(210)[0].tolist(), CONTEXT, limit=6)])

    first = measure("first")
    assert measure("second") != first
    assert (measure("first"), len(prefills)) == (first, 2)
    model.generation_config.eos_token_id = list(range(model.config.vocab_size))
    assert measure("first")[0][0].value == ""


@pytest.mark.parametrize(
    "name", ["results.md", "results.json", "bytes.png", "needles.png", "journal-0.jsonl"]
)
def test_a_users_file_in_the_folder_is_refused_before_any_work(tmp_path, prefills, name):
    (tmp_path / name).write_text('{"model": "mine"}')
    with pytest.raises(ValueError, match=f"{name} exists and is not a flexdkv"):
        evaluate(learner_model(), tiny_tokenizer(), tmp_path, pattern=random_pattern(), lengths=[1024])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"model": "mine"}'}
    assert not prefills


def test_a_second_run_replaces_its_own_report(tmp_path):
    options = {"tasks": ["needles"], "methods": [], "lengths": [1024], "protocol": EAGER}
    for samples in (1, 2):
        count = evaluate(learner_model(), tiny_tokenizer(), tmp_path, samples=[samples], **options)[0].count
        assert f"(n={count})" in (tmp_path / "results.md").read_text(encoding="utf-8")


def test_kvzip_scores_are_the_largest_attention_weights():
    model, ids = learner_model(), random_ids(300)
    model.set_attn_implementation("eager")
    weights = torch.cat(model(ids, output_attentions=True).attentions)  # [layers, query heads, T, T]
    wanted = weights[..., 30:, 4:30].amax((2, 3)).unflatten(1, (2, -1)).amax(2)
    torch.testing.assert_close(
        head_scores(model, ids[0].tolist(), range(4, 30)), wanted, atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["h2o"]}, "no method is called h2o"),
        ({"keep": [20]}, "at most 1, not 20"),
        ({"tasks": ["ruler:qa"]}, "neither a file nor a task; .*ruler:qa_1"),
        ({"lengths": [10**6]}, "past the model's window"),
        ({"samples": [1, 2, 3]}, "one for each task"),
        ({"budget": ["lots"]}, "budget must be"),
    ],
)
def test_bad_requests_name_the_cause(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(learner_model(), tiny_tokenizer(), tmp_path, **{"pattern": random_pattern()} | options)


def test_the_command_under_torchrun_matches_one_process(tmp_path):
    model, pattern = learner_model(), random_pattern(bins=130)
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    pattern.save(tmp_path / "pattern.safetensors")
    (tmp_path / "main.py").write_text("from flexdkv.cli import main\nmain()\n")
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = (
        "eval model --pattern pattern.safetensors --keep 0.01,0.5 --length 1024 --samples 2,1 --no-compile"
    )
    arguments = [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", "main.py", *command.split()]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr

    out = tmp_path / "flexdkv-eval"
    options = {"keep": [0.01, 0.5], "lengths": [1024], "samples": [2, 1], "protocol": EAGER}
    alone = evaluate(model, tiny_tokenizer(), tmp_path / "alone", pattern=pattern, **options)
    sharded = json.loads((out / "results.json").read_text())["results"]
    assert alone[-1].count == 4  # the passages of one context
    for ours, theirs in zip(alone, sharded, strict=True):
        assert ours.scores == pytest.approx(theirs["scores"], abs=1e-4)
    assert done.stdout.count("needles †") == 1  # a random model finds none, and one process reports
    assert done.stdout.count(") ‡") == 2  # sink and recent window alone take more than 1%
    assert {"journal-0.jsonl", "journal-1.jsonl", "bytes.png", "needles.png"} <= {
        x.name for x in out.iterdir()
    }
    assert not hasattr(model.model, "flexdkv")
