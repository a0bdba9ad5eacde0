"""`calibrate`, its first need, and the folder in which it is kept."""

import copy
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from learning.learning_kit import SMALL, learner_model, tiny_tokenizer
from pages import stored
from tiny import random_ids, random_pattern, tiny_model
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM

import flexdkv
from flexdkv.cache.quantize import FORMATS
from flexdkv.learning import calibration, library
from flexdkv.learning.recording import record
from flexdkv.pattern.quality import BAR, Quality


@pytest.fixture
def prefills(monkeypatch):
    """The length of each calibration."""
    lengths = []
    monkeypatch.setattr(
        calibration, "record", lambda model, ids: lengths.append(len(ids)) or record(model, ids)
    )
    return lengths


def patched(model=None, **options):
    return flexdkv.patch(model or learner_model(), tokenizer=tiny_tokenizer(), compile=False, **options)


def calibrated(model=None, **options):
    return flexdkv.calibrate(model or learner_model(), tiny_tokenizer(), length=512, **options)


def test_a_head_that_changes_nothing_ranks_last_and_the_model_is_left_as_it_was():
    model = learner_model().train()
    model.model.layers[1].self_attn.o_proj.weight.data[:, :32] = 0  # both query heads of KV head 0
    pattern = calibrated(model)
    assert pattern.scores[1, 0].max() == 0 < pattern.scores[[0, 0, 1], [0, 1, 1]].min()
    assert model.training and all(x.requires_grad and x.grad is None for x in model.parameters())
    quality = Quality.of(pattern)
    assert 0 < quality.rounding["int8"] < quality.rounding["int4"] < quality.evicting[0] == 1
    assert quality.loss("plain", pattern.keep + 0.04) <= BAR < quality.loss("plain", pattern.keep - 0.04)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_the_check_rounds_as_the_pages_do(name):
    model, ids = learner_model(), random_ids(200)
    recording = record(model, ids[0].tolist())
    with torch.no_grad():
        exact = model(torch.cat([ids, ids[:, :1]], 1)).logits[0, -1]
        calibration._round(model, recording, FORMATS[name])
        cache = flexdkv.prefill(flexdkv.patch(model, name, compile=False), ids)
    pages, own = cache.batch.pool.layers[1], cache.batch.sequences[0]
    keys, values = (x[own.table[1]].flatten(1, 2)[:, 1:200] for x in pages.widened(torch.float32))
    k, v = (x[0, :, 1:] for x in recording.context[1])
    format, q = FORMATS[name], exact[:16].expand(2, 1, 1, 16)
    torch.testing.assert_close(format.restore(values[:, :, None], own.constants[1])[:, :, 0], v)
    logits = (format.query(q, own.constants[1])[:, 0] * keys).sum(-1), (q[:, 0] * k).sum(-1)
    torch.testing.assert_close(*(x - x[:, :1] for x in logits), atol=1e-3, rtol=0)


def test_it_runs_on_first_need_once_for_each_length_and_model(prefills, caplog):
    model, ids = patched(), random_ids(1700)
    answer = model.generate(ids[:, :500], max_new_tokens=5)
    assert not prefills
    assert torch.equal(answer, learner_model().generate(ids[:, :500], max_new_tokens=5))
    with torch.inference_mode():
        for length in (600, 1500, 1700):
            model.generate(ids[:, :length], max_new_tokens=1)
    assert prefills == [1024, 2048]
    assert caplog.text.count("In its calibration") == 2
    flexdkv.prefill(patched(budget=0.2), ids)
    flexdkv.calibrate(learner_model(), tiny_tokenizer(), length=1024)
    assert prefills == [1024, 2048]
    flexdkv.prefill(patched(learner_model(seed=1)), ids)
    assert prefills == [1024, 2048, 2048]


def test_keep_on_a_model_without_a_pattern_counts_unrounded_tokens():
    cache = flexdkv.prefill(patched(keep=0.5), random_ids(1400))
    assert cache.origin.storage == "plain"
    assert 0.48 < stored(cache).float().mean() <= 0.5


def test_a_learned_pattern_is_found_where_it_reaches(prefills):
    learned = flexdkv.learn(
        learner_model(), tiny_tokenizer(), **SMALL | {"length": 768, "steps": 2, "held_out": 1}
    )
    found = library.Library(learner_model(), tiny_tokenizer())
    assert torch.equal(found.near(1000).scores, learned.scores)
    assert Quality.of(found.near(1000)) is not None
    assert found.near(2000).info["method"] == "calibration"


def test_a_folder_that_cannot_be_written_costs_only_time(cache_folder, monkeypatch, prefills, caplog):
    (cache_folder / "file").touch()
    monkeypatch.setenv("FLEXDKV_CACHE", str(cache_folder / "file" / "below"))  # unwritable even for root
    model = patched(budget=0.15)
    for _ in range(2):
        assert not stored(flexdkv.prefill(model, random_ids(1400))).all()
    assert prefills == [1024]
    assert "FLEXDKV_CACHE" in caplog.text


def test_a_damaged_file_is_made_again(cache_folder, prefills):
    first = calibrated()
    (path,) = cache_folder.glob("*/*.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    assert torch.equal(calibrated().scores, first.scores)
    calibrated()
    assert len(prefills) == 2


def test_two_processes_that_start_together_calibrate_once(tmp_path):
    script = f"""
import sys, time, torch
from pathlib import Path
from flexdkv.pattern import Pattern
from flexdkv.pattern.store import Store
Path({str(tmp_path)!r}, sys.argv[1]).touch()
while len(list(Path({str(tmp_path)!r}).iterdir())) < 2:
    time.sleep(0.01)
make = lambda: time.sleep(1) or Pattern(torch.ones(1, 1, 1), info={{"by": sys.argv[1]}})
print(Store("model").made_once("1024", make).info["by"])
"""
    started = [subprocess.Popen([sys.executable, "-c", script, x], stdout=subprocess.PIPE) for x in "ab"]
    assert {process.communicate(timeout=300)[0].strip() for process in started} in ({b"a"}, {b"b"})


def test_quantised_weights():
    model = learner_model()
    quantize_(model, Int8WeightOnlyConfig())
    scores = torch.stack([calibrated(one).scores.flatten() for one in (model, learner_model())])
    assert torch.corrcoef(scores)[0, 1] > 0.5


def test_layers_without_a_backward_pass_are_scored_by_attention():
    model = learner_model()
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.detach())
    pattern = calibrated(model)
    assert pattern.info["scored_by"] == "attention"
    assert pattern.scores.min() > 0 and pattern.scores.std() > 0


def test_offloaded_layers_and_a_tokenizer_beside_the_weights(tmp_path):
    for part in (learner_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    text = "The afternoon was mild. " * 200  # so that neither is read from the folder
    torch.testing.assert_close(
        flexdkv.calibrate(model, length=512, text=text).scores, calibrated(text=text).scores
    )
    assert not stored(
        flexdkv.prefill(flexdkv.patch(model, budget=0.15, compile=False), random_ids(1400))
    ).all()


def test_sliding_layers_and_capped_logits():
    model = patched(learner_model("gemma2", sliding_window=64), budget=0.2)
    cache = flexdkv.prefill(model, random_ids(1500))
    assert 0.15 < cache.nbytes / cache.origin.architecture.dense_bytes(1500, 4) <= 0.2


def test_a_length_that_does_not_fit_in_memory_is_stretched_from_one_that_does(monkeypatch):
    def limited(model, ids):
        if len(ids) > 1024:
            raise torch.OutOfMemoryError
        return record(model, ids)

    monkeypatch.setattr(calibration, "record", limited)
    cache = flexdkv.prefill(patched(budget=0.1), random_ids(4000))
    assert 0.09 < cache.nbytes / cache.origin.architecture.dense_bytes(4000, 4) <= 0.1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_patched_model_calibrates(clone):
    assert not stored(flexdkv.prefill(clone(patched(budget=0.15)), random_ids(1400))).all()


def test_own_text_is_used_and_not_stored(cache_folder):
    own = calibrated(text=(Path(__file__).parents[2] / "examples" / "logbook.txt").read_text())
    assert not list(cache_folder.iterdir())
    assert not torch.equal(own.scores, calibrated().scores)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"length": 100}, "from 512 to the model's window"),
        ({"length": 9000}, "from 512 to the model's window"),
        ({"text": "Too short."}, "fewer than the length"),
        ({"text": ["a"]}, "one string"),
        ({"tokenizer": None}, "pass tokenizer="),
        ({"tokenizer": "gpt2"}, "must be a transformers tokenizer"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        flexdkv.calibrate(learner_model(), **{"tokenizer": tiny_tokenizer()} | options)


def test_another_models_tokenizer_is_refused():
    with pytest.raises(ValueError, match="tokens that the model lacks"):
        calibrated(tiny_model())


def test_a_codec_takes_the_calibrated_tokens():
    model, ids = patched(kv_dtype=flexdkv.ResidualKV(), keep=0.6), random_ids(2100)
    cache = flexdkv.prefill(model, ids[:, :1500])
    model.generate(ids, cache=cache, max_new_tokens=2)
    assert any(archive.tokens for own in cache.batch.sequences[0].archives for archive in own)


def test_a_model_without_a_tokenizer_is_refused_when_it_is_patched(tmp_path):
    learner_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="pass tokenizer="):
        flexdkv.patch(AutoModelForCausalLM.from_pretrained(tmp_path), compile=False)


@pytest.mark.parametrize("table", [3, {}, {"shares": [1], "evicting": ["x"], "rounding": {}, "questions": 1}])
def test_a_malformed_table_is_refused(table):
    with pytest.raises(ValueError, match="malformed quality table"):
        flexdkv.patch(learner_model(), replace(random_pattern(), info={"quality": table}), budget=0.2)
