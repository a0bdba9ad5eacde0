"""When a step is captured and replayed. A GPU runs real CUDA graphs, and a CPU a tape that stands in for one."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from reference import Reference, assert_generates
from tiny import random_ids, random_pattern, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import flexdkv
from flexdkv.attention import paged
from flexdkv.engine import cuda_graphs
from flexdkv.engine.settings import Settings


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: replays tensor operations on the tensors it saw, and no Python."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = operation(*args, **(kwargs or {}))
        self.operations.append((operation, args, kwargs or {}, result))
        return result


def capture_on_tape(run, device):
    with Tape() as tape:
        output = run()
    for tensor, old in reversed(tape.overwritten):  # a capture does not run
        tensor.copy_(old)
    kind, hidden = type(output), output.last_hidden_state

    def replay():
        fresh = {}
        for operation, args, kwargs, result in tape.operations:
            assert operation is not torch.ops.aten._local_scalar_dense.default, "waits for the device"
            args, kwargs = tree_map_only(torch.Tensor, lambda x: fresh.get(id(x), x), (args, kwargs))
            fresh.update(
                zip(map(id, tree_leaves(result)), tree_leaves(operation(*args, **kwargs)), strict=True)
            )
        return kind(last_hidden_state=fresh[id(hidden)])

    return replay


@pytest.fixture
def graphs(device, monkeypatch):
    """For each capture, how often it was replayed."""
    replays, capture = [], cuda_graphs.capture
    if device == "cpu":
        capture = capture_on_tape
        monkeypatch.setattr(Settings, "compiles", lambda *_: False)
        monkeypatch.setattr(cuda_graphs, "on_gpu", lambda settings, _: settings.compile)
        monkeypatch.setattr("flexdkv.cache.quantize.math", SimpleNamespace(isfinite=lambda _: False))
        # The kernels' arithmetic, uncompiled: unlike attention by rows, it has no shape that depends on the data.
        monkeypatch.setattr(paged, "attention_by_rows", paged._attention_by_kernels)

    def counting(run, device):
        replay, number = capture(run, device), len(replays)
        replays.append(0)

        def counted():
            replays[number] += 1
            return replay()

        return counted

    monkeypatch.setattr(cuda_graphs, "capture", counting)
    return replays


def test_a_hundred_requests_capture_once_for_each_size_on_the_ladder(make_pair, graphs, device):
    (model, reference), rng = make_pair(compile=True), random.Random(0)
    for number in range(100):
        length, size = (400, 4) if number == 0 else (rng.randint(1, 400), rng.randint(1, 4))
        ids = random_ids(length, size, seed=number, device=device)
        answer = model.generate(ids, max_new_tokens=4)
        if number % 10 == 0:
            assert torch.equal(answer[-1], reference.greedy(ids[-1], [(0, length)], 4))
    assert len(graphs) == 3  # 1, 2 and 4
    assert sum(graphs) == 300 - 3


def test_a_pool_that_keeps_growing_is_captured_again_only_as_it_doubles(make_pair, graphs, device):
    model = make_pair(compile=True)[0]
    for length in range(100, 3000, 100):
        model.generate(random_ids(length, device=device), max_new_tokens=3)
    assert 2 <= len(graphs) <= 7


@pytest.mark.parametrize("kv_dtype", [None, "int4", flexdkv.FreqDepthKV()], ids=["plain", "int4", "archives"])
def test_replay_follows_growth_eviction_and_beams(graphs, device, kv_dtype):
    model, ids, answers = tiny_model(device=device), random_ids(300, device=device), []
    method = {"pattern": random_pattern(), "keep": 0.3, "kv_dtype": kv_dtype}
    for compile in (False, True):
        flexdkv.patch(
            model,
            **({"pattern": kv_dtype} if isinstance(kv_dtype, flexdkv.Codec) else method),
            compile=compile,
        )
        cache, logits = flexdkv.prefill(model, ids), []
        cache.batch_repeat_interleave(3)
        for step, tokens in enumerate(random_ids(140, 3, seed=1, device=device).split(1, 1)):
            with torch.no_grad():
                logits.append(model(tokens, cache=cache).logits)
            if step % 30 == 0:
                cache.reorder_cache(torch.tensor([2, 0, 0]))
        answers.append(torch.cat(logits, 1))
    assert (answers[0] - answers[1]).abs().median() < 1e-3
    assert (answers[0] - answers[1]).abs().max() < (0.5 if kv_dtype == "int4" else 1e-3)
    assert sum(graphs) > 120


def test_replay_follows_a_fork_that_moves_the_shared_pool(make_pair, graphs, device):
    (model, reference), ids, forks = make_pair(compile=True), random_ids(300, device=device), []
    cache = flexdkv.prefill(model, ids[:, :290])

    def move_the_shared_pool(input_ids, scores):
        if input_ids.shape[1] % 10 == 0:
            forks.append(cache.fork())
            forks[-1].reserve(2000)
        return scores

    options = {"cache": cache.fork(), "logits_processor": [move_the_shared_pool]}
    assert_generates(model, reference, ids, [(0, 290)], 40, **options)
    assert sum(graphs) > 30


def test_a_graph_is_not_replayed_after_the_model_changed(graphs, device):
    model, ids = tiny_model(device=device), random_ids(300, device=device)
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")

    def check():
        answer = model.generate(input_ids=ids, max_new_tokens=12)
        assert torch.equal(answer[0], reference.greedy(ids[0], [(0, 300)], 12))

    reference = plain = Reference(model, random_pattern())
    flexdkv.patch(model, random_pattern())
    check()
    model = get_peft_model(model, config).eval()
    reference = Reference(flexdkv.unpatch(copy.deepcopy(model)).merge_and_unload(), random_pattern())
    check()
    with model.disable_adapter():
        reference = plain
        check()
        for owner in (model.get_base_model(), plain.model):
            owner.model.layers[0].mlp.up_proj.weight.data = owner.model.layers[0].mlp.up_proj.weight * 3
        check()
        for owner in (model.get_base_model(), plain.model):
            owner.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out * 3)
        check()
    assert len(graphs) == 4


def test_a_failed_capture_warns_once_and_stays_right(make_pair, graphs, device, monkeypatch):
    def unrecordable(run, device):
        raise RuntimeError("operation not permitted when stream is capturing")

    model, reference = make_pair(compile=True)
    if device == "cpu":
        monkeypatch.setattr(cuda_graphs, "capture", unrecordable)
    norm = model.model.norm
    norm.forward = lambda x, forward=norm.forward: (
        forward(x) * bool(x.isfinite().all())
    )  # waits for the device
    with pytest.warns(UserWarning, match="cannot be a CUDA graph") as caught:
        for _ in range(2):
            assert_generates(model, reference, random_ids(300, device=device), [(0, 300)], 6, do_sample=True)
    assert sum("CUDA graph" in str(warning.message) for warning in caught) == 1
