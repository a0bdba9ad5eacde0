import copy

import pytest
import torch
from learning_kit import SMALL, SMALL_PAPER, learner_model, tiny_tokenizer
from torch.testing import assert_close

import flexdkv
from flexdkv.files import read_tensors, write_tensors
from flexdkv.hf.support import inspect_model
from flexdkv.learning import paper, table, training
from flexdkv.learning.geometry import blank_pattern

pytestmark = pytest.mark.filterwarnings("ignore:the dense model answers only")


def learn(model=None, base=SMALL, **options):
    return flexdkv.learn(model or learner_model(), tiny_tokenizer(), **base | options)


def test_learning_finds_the_only_head_that_matters(device):
    model = learner_model(device=device)
    with torch.no_grad():  # silence all but the second KV head of the first layer
        model.model.layers[0].self_attn.o_proj.weight[:, :32] = 0
        model.model.layers[1].self_attn.o_proj.weight[:] = 0
    bits = learn(model, steps=40).at(0.33).bits
    assert bits[0, 1].sum() >= 0.8 * bits.sum() > 0


def test_the_pattern_describes_itself_and_survives_its_file(tmp_path):
    model = learner_model()
    with pytest.warns(UserWarning, match="the dense model answers only 0 of"):
        learn(model, held_out=2).save(tmp_path / "p.safetensors")
    pattern = flexdkv.Pattern.load(tmp_path / "p.safetensors")
    rows = pattern.info["held_out"]
    assert (pattern.length, pattern.architecture, pattern.info["prefills"]) == (320, inspect_model(model), 2)
    assert pattern.retrieval.shape == (2, 4, 9)
    assert [row["keep"] for row in rows] == [0.15, 0.2, 0.35, 0.5, 0.75, 1]
    assert rows[0]["kl"] > rows[-2]["kl"] > 1e-4 > rows[-1]["kl"]
    assert torch.equal(pattern.bits, pattern.at(table.default_budget(rows)).bits)


@pytest.mark.parametrize(
    ("correct", "kls", "budget"),
    [
        ((95, 99, 100), (0.04, 0.01, 0), 0.2),
        ((94, 99, 100), (0.04, 0.01, 0), 0.5),
        ((99, 99, 100), (0.06, 0.01, 0), 0.5),
        ((99, 80, 100), (0.04, 0.01, 0), 1),
        ((0, 0, 10), (0.04, 0.01, 0), 0.2),  # the dense model cannot answer, so only KL counts
    ],
)
def test_the_default_budget_is_the_smallest_close_to_dense(correct, kls, budget):
    columns = zip((0.2, 0.5, 1), correct, kls, strict=True)
    rows = [
        {"keep": keep, "correct": count, "accuracy": count / 100, "kl": kl} for keep, count, kl in columns
    ]
    assert table.default_budget(rows) == budget


def test_the_model_is_left_as_it_was_and_its_mode_does_not_matter():
    model = learner_model(attention_dropout=0.5).train()
    model.lm_head.requires_grad_(False)
    before = copy.deepcopy(model)
    with torch.inference_mode():
        scores = learn(model).scores
    assert torch.equal(scores, learn().scores)
    assert all(module.training for module in model.modules())
    assert model.model.layers[0].self_attn.config is model.config
    assert not model.model._forward_hooks
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        assert (now.requires_grad, now.grad) == (then.requires_grad, None)
        assert torch.equal(now, then)


def test_a_patched_model_learns_the_same_pattern():
    pattern = learn()
    assert torch.equal(
        learn(flexdkv.patch(learner_model(), pattern, keep=0.3, compile=False)).scores, pattern.scores
    )


def test_memory_changes_the_prefills_and_not_the_result():
    roomy, tight = learn(steps=21), learn(steps=21, memory_gb=0)
    assert (roomy.info["prefills"], tight.info["prefills"]) == (2, 3)
    assert torch.equal(roomy.scores, tight.scores)


def test_sliding_and_capped_layers_with_no_chat_template(device):
    model = learner_model("gemma2", device=device, sliding_window=24, attn_logit_softcapping=5.0)
    pattern = flexdkv.learn(model, tiny_tokenizer(chat=False), **SMALL | {"held_out": 1})
    assert pattern.architecture.windows == (24, None)
    assert torch.equal(pattern.scores[0, 0], pattern.scores[0, 1])  # never pruned, so never taught
    assert not torch.equal(pattern.scores[1, 0], pattern.scores[1, 1])
    assert pattern.info["held_out"][-1]["kl"] < 1e-4


def test_tied_rankings():
    head, distance, span = (learn(ranking=name).scores for name in ("head", "distance", "span"))
    assert (head == head[..., :1]).all() and head.unique().numel() == 4
    assert (distance == distance[0, 0]).all() and distance.unique().numel() == 9
    assert (span.diff() < 0).all() and span[..., 0].unique().numel() == 4


def test_own_text_replaces_the_filler():
    one, other = (learn(texts=[" ".join(map(str, range(start, start + 400)))]) for start in (0, 5000))
    assert not torch.equal(one.scores, other.scores)


def test_the_papers_recipe(device, monkeypatch):
    monkeypatch.setattr(paper, "RELAXED_STEPS", 2)
    model = learner_model(device=device)
    pattern = learn(model, SMALL_PAPER, steps=4, ratio=0.25)
    assert pattern.info["prefills"] == 16  # four rounds of four contexts, each prefilled once
    # Eight query-head gates are kept, and they fall in at least four and at most eight KV-head bins.
    assert 4 <= pattern.bits.sum() <= 8
    assert pattern.scores[pattern.bits].min() >= pattern.scores[~pattern.bits].max()
    start = paper.initial_log_alpha(pattern.retrieval).unflatten(1, (2, 2)).amax(2) + paper.OPEN_SHIFT
    assert 0.01 < (pattern.scores.logit() - start).abs().max() < 0.0401  # four steps of Adam at 0.01
    monkeypatch.setattr(paper, "RELAXED_STEPS", 4)
    assert not torch.equal(learn(model, SMALL_PAPER, steps=4, ratio=0.25).scores, pattern.scores)


@pytest.mark.parametrize("base", [SMALL, SMALL_PAPER | {"steps": 4}], ids=["default", "paper"])
def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch, base):
    monkeypatch.setattr(training, "SAVE_SECONDS", 0)
    path, reports = tmp_path / "run.checkpoint", []

    def interrupt(stage, done, total):
        if (stage, done) == ("Learning", 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        learn(base=base, checkpoint=path, progress=interrupt)
    with pytest.raises(ValueError, match="another seed"):
        learn(base=base, checkpoint=path, seed=1)
    tuned = learner_model()
    tuned.model.layers[0].mlp.up_proj.weight.data[1, 1] += 1e-3
    with pytest.raises(ValueError, match="another model"):
        learn(tuned, base, checkpoint=path)
    tensors, header, _ = read_tensors(path, "checkpoint", 1)
    for damage in [
        (tensors, header | {"step": 10**6}),
        (tensors, header | {"settings": []}),
        (tensors | {"0/exp_avg": torch.zeros(1)}, header),
    ]:
        write_tensors(tmp_path / "odd", "checkpoint", 1, *damage)
        with pytest.raises(ValueError, match="not a valid checkpoint"):
            learn(base=base, checkpoint=tmp_path / "odd")
    resumed = learn(base=base, checkpoint=path, progress=lambda *report: reports.append(report))
    assert reports[0] == ("Learning", 3, base["steps"])
    assert_close(resumed.scores, learn(base=base).scores, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 9000}, "beyond the model's window of 8192"),
        ({"length": 90}, "leaves nothing to learn"),
        ({"block": 0}, "must be positive"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"recipe": "mine"}, "recipe must be"),
        ({"ranking": "mine"}, "ranking must be one of"),
        ({"ratio": 0.2}, "default recipe takes no ratio"),
        ({"recipe": "paper"}, "paper recipe takes no documents"),
        ({"recipe": "paper", "documents": None, "ratio": 2}, "ratio is the share"),
        ({"recipe": "paper", "documents": None, "block": 8}, "need a block above 8"),
        ({"texts": ["brief"]}, "give more text"),
        ({"checkpoint": "no/such/folder/run"}, "does not exist"),
    ],
)
def test_bad_requests_are_refused_before_any_prefill(monkeypatch, options, message):
    monkeypatch.delattr("flexdkv.learning.recording.record_context")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        learn(**options)


def test_models_with_nothing_to_learn_are_refused():
    with pytest.raises(ValueError, match="nothing to prune"):
        learn(learner_model("mistral", sliding_window=16))
    with pytest.raises(ValueError, match="no output layer"):
        learn(learner_model().model)


def test_long_contexts_get_the_papers_geometry():
    pattern = blank_pattern(inspect_model(learner_model()), 130_816)
    assert (pattern.block, pattern.sink, pattern.recent, pattern.bins) == (128, 128, 1024, 1013)
