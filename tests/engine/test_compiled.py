"""The compiled step: what it allocates, when it compiles, users' own graphs, and graph replay."""

import gc
import random
import re
import runpy
import threading
from pathlib import Path

import pytest
import torch
from reference import assert_close, assert_generates
from tiny import left_padded, random_ids, random_pattern, tiny_model
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import flexdkv
from flexdkv.hf import graph
from flexdkv.hf.engine import Engine
from flexdkv.hf.linear import head_forward
from flexdkv.pool import compiling


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


@torch.no_grad()
def test_a_step_is_one_flex_graph_a_layer_and_copies_no_pool(make_pair, device):
    model, ids = make_pair(pattern=random_pattern(keep=1), compile=True)[0], random_ids(6000, device=device)
    cache = flexdkv.prefill(model, ids)
    model(ids[:, :1], cache=cache.fork())
    cache.reserve(1)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model(ids[:, :1], cache=cache)
    events = profiler.events()
    assert sum(event.name.startswith("Torch-Compiled Region") for event in events) == 2
    pool = cache.layouts[0].pool.pages[0].nbytes
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        model(ids[:, :1], cache=cache)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < pool
    # No buffer of the generated code has the pool's shape.
    torch._dynamo.reset()
    _, sources = run_and_get_code(lambda: model(ids[:, :1], cache=cache))
    allocations = [line for source in sources for line in source.splitlines() if "= empty_strided" in line]
    assert allocations
    assert not [line for line in allocations if "128, 16)" in line or "128*s" in line]


@torch.no_grad()
def test_all_layers_share_one_graph(make_pair, device, monkeypatch):
    # As in a new process: a compiled layer leaves this set, and a guard on it would fail.
    monkeypatch.setattr("kernels._internals.layer.layer._ACTIVE_KERNEL_FUNCS.global_var", None)
    model, ids = make_pair(compile=True)[0], random_ids(300, device=device)
    cache = flexdkv.prefill(model, ids)
    torch._dynamo.reset()
    before = graphs_compiled()
    for _ in range(2):
        model(ids[:, :1], cache=cache)
    assert graphs_compiled() == before + 1


@pytest.mark.parametrize("slow", [False, True])
def test_only_a_slow_compilation_is_announced(monkeypatch, caplog, slow):
    def inductor(graph, inputs, options):
        for thread in threading.enumerate():
            if slow and isinstance(thread, threading.Timer):
                thread.join()
        return graph

    monkeypatch.setattr(torch._inductor, "compile", inductor)
    monkeypatch.setattr(compiling, "_QUIET_SECONDS", 0 if slow else 600)
    compiling._announce_compilation.cache_clear()
    assert compiling.kernel(lambda x: x + 1, "cpu")(torch.ones(2)).tolist() == [2, 2]
    assert ("compiling kernels" in caplog.text) == slow


def test_block_lists_have_the_strides_that_cudas_general_kernel_reads(make_pair):
    """It steps from row to row by the head's stride. The CPU kernel does not, but prints what it was given."""
    model, ids = make_pair(compile=True)[0].cpu(), random_ids(300)
    cache = flexdkv.prefill(model, ids)
    torch._dynamo.reset()
    _, sources = run_and_get_code(lambda: model(ids[:, :5], cache=cache))
    for name in ("kviStride", "num_kviStride"):
        by_batch, by_head = (re.search(rf" {name}{dim} = (.*);", "".join(sources))[1] for dim in "BH")
        assert by_head == by_batch != "0L"


def test_a_soak_of_mixed_requests_stops_compiling_and_holds_no_memory(make_pair, device):
    model, reference = make_pair(compile=True)
    document = random_ids(400, device=device)
    shared, rng = flexdkv.prefill(model, document), random.Random(0)

    def request(kind):
        rows = [random_ids(rng.randint(2, 400), seed=rng.randrange(99), device=device)[0] for _ in range(2)]
        new = {"max_new_tokens": rng.randint(2, 3)}
        if kind == 0:
            model.generate(rows[0][None], **new)
        elif kind == 1:
            ids, mask = left_padded(rows)
            model.generate(ids, attention_mask=mask, do_sample=True, **new)
        elif kind == 2:
            model.generate(rows[0][None], num_beams=2, **new)
        else:
            model.generate(torch.cat([document, rows[0][None]], 1), cache=shared.fork(), **new)

    def tensor_bytes():
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta]
        return sum(x.nbytes for x in tensors)

    model(document[:, :5], cache=shared.fork())  # short questions have a graph, and are rare below
    for number in range(100):
        request(number % 4)
    compiled, held = graphs_compiled(), tensor_bytes()
    for number in range(900):
        request(number % 4)
    assert graphs_compiled() == compiled
    assert tensor_bytes() <= held + shared.nbytes
    assert_generates(
        model, reference, torch.cat([document, document[:, :5]], 1), [(0, 400)], 300, cache=shared
    )
    assert graphs_compiled() == compiled


@torch.no_grad()
def test_a_users_own_graph_serves_prompt_after_prompt(make_pair, device):
    model, reference = make_pair(compile=True)
    step = torch.compile(model.forward, fullgraph=True, mode="reduce-overhead")
    for context in (300, 170, 900):
        ids = random_ids(context + 141, seed=context, device=device)
        cache = flexdkv.prefill(model, ids[:, :context]).fork()
        cache.reserve(140)
        before = graphs_compiled()
        logits = [step(token.view(1, 1), cache=cache).logits[0].clone() for token in ids[0, context:-1]]
        assert context == 300 or graphs_compiled() == before
        assert cache.get_seq_length() == context + 140
        with (
            pytest.raises(RuntimeError, match="reserve") if device == "cpu" else pytest.MonkeyPatch.context()
        ):
            if device == "cpu":  # on a GPU this is a device assertion, which ends the process
                step(ids[0, -1].view(1, 1), cache=cache)
        logits.append(model(ids[:, -1:], cache=cache).logits[0])
        assert_close(torch.cat(logits), reference.logits(ids[0], [(0, context)])[context:])
    with pytest.raises(torch._dynamo.exc.Unsupported, match="reserve"):
        step(ids[:, :1].clone(), cache=cache.fork())


@pytest.mark.parametrize(("dtype", "kv_dtype"), [(torch.bfloat16, None), (torch.float32, "int8")])
@torch.no_grad()
def test_a_users_own_graph_converts_attentions_output(device, dtype, kv_dtype):
    model = flexdkv.patch(
        tiny_model(device=device).to(dtype), random_pattern(), kv_dtype=kv_dtype, compile=False
    )
    ids = random_ids(301, device=device)
    cache = flexdkv.prefill(model, ids[:, :-1])
    expected = model(ids[:, -1:], cache=cache.fork()).logits
    cache.reserve(1)
    logits = torch.compile(model.forward, fullgraph=True)(ids[:, -1:].clone(), cache=cache).logits
    assert (logits - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("kv_dtype", [None, "int8"])
@torch.no_grad()
def test_reordered_beams_are_ready_for_a_users_own_graph(device, kv_dtype):
    model = flexdkv.patch(tiny_model(device=device), random_pattern(), kv_dtype=kv_dtype, compile=False)
    ids = random_ids(300, device=device)
    cache = flexdkv.prefill(model, ids)
    cache.batch_repeat_interleave(2)
    for _ in range(140):  # past a block's edge, and past the first reserve
        cache.reorder_cache(torch.tensor([1, 0]))
        assert cache.is_traceable()
        model(ids[0, :2, None], cache=cache)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (2, 2), (17, 1)])
@torch.no_grad()
def test_a_large_output_layer_gives_the_stock_logits(shape):
    head, hidden = torch.nn.Linear(64, 2**14), torch.randn(*shape, 64)
    assert_close(head_forward(head, hidden), head(hidden))


def test_generate_works_over_a_forward_that_the_user_compiled(make_pair, device):
    model, reference = make_pair()
    model.forward = torch.compile(model.forward, backend="eager")
    assert_generates(model, reference, random_ids(300, device=device), [(0, 300)])


def test_a_hook_on_one_layer_runs_in_the_compiled_step(make_pair, device):
    model, reference = make_pair(compile=True)
    ids = random_ids(300, device=device)
    assert_generates(model, reference, ids, [(0, 300)])
    for owner in (model, reference.model):
        owner.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out * 2)
    assert_generates(model, reference, ids, [(0, 300)])
    assert not graph.is_capturable(model.model)


def test_a_layer_that_cannot_be_traced_says_so_and_stays_right(make_pair, device):
    model, reference = make_pair(compile=True)
    model.model.layers[0].mlp.register_forward_hook(torch.compiler.disable(lambda *_: None))
    with pytest.warns(UserWarning, match="compiles only its attention") as caught:
        assert_generates(model, reference, random_ids(300, device=device), [(0, 300)])
    assert len(caught) == 1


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


def attention_of_fixed_shape(operands, state, last_visible, scoring):
    """Like the compiled kernel, and unlike the uncompiled path, it has no shape that depends on the data."""
    index = (state.first_index[..., None] + torch.arange(128)).flatten(1)
    last_visible = last_visible.repeat_interleave(operands.q.shape[2] // last_visible.shape[1], 1)
    logits = operands.q[:, 0] @ operands.k.flatten(0, 1).T * scoring.scale
    weights = logits.masked_fill(index[:, None] > last_visible[..., None], -torch.inf).softmax(-1)
    return (weights @ operands.v.flatten(0, 1))[:, None]


def test_graph_replay_follows_growth_forks_and_beams(make_pair, monkeypatch):
    """The bookkeeping around a CUDA graph, checked without a GPU. The GPU job runs the real thing."""
    captures, replays = [], []

    def capture(step, device):
        with Tape() as tape:
            output = step()
        for tensor, old in reversed(tape.overwritten):  # a capture does not run
            tensor.copy_(old)
        captures.append(None)

        def replay():
            fresh = {}
            for operation, args, kwargs, result in tape.operations:
                assert operation is not torch.ops.aten._local_scalar_dense.default, "waits for the device"
                args, kwargs = tree_map_only(torch.Tensor, lambda x: fresh.get(id(x), x), (args, kwargs))
                fresh.update(
                    zip(map(id, tree_leaves(result)), tree_leaves(operation(*args, **kwargs)), strict=True)
                )
            replays.append(None)
            return fresh[id(output)]

        return replay

    model, reference = make_pair(compile=True)
    model.cpu(), reference.model.cpu()
    monkeypatch.setattr(Engine, "compiles", lambda *_: False)
    monkeypatch.setattr(graph, "capture", capture)
    monkeypatch.setattr("flexdkv.pool.attention._plain", attention_of_fixed_shape)
    monkeypatch.setattr(graph, "on_gpu", lambda _: True)
    ids = random_ids(300)
    assert_generates(model, reference, ids, [(0, 300)], 400, do_sample=True)
    assert 2 <= len(captures) <= 4
    assert len(replays) >= 399 - len(captures)

    cache, forks = flexdkv.prefill(model, ids[:, :290]), []

    def move_the_shared_pool(input_ids, scores):
        if input_ids.shape[1] % 10 == 0:
            forks.append(cache.fork())
            forks[-1].reserve(2000)
        return scores

    assert_generates(
        model, reference, ids, [(0, 290)], 40, cache=cache.fork(), logits_processor=[move_the_shared_pool]
    )

    replays.clear()
    replayed = model.generate(ids, num_beams=3, max_new_tokens=30)
    assert len(replays) > 20
    monkeypatch.setattr(graph, "on_gpu", lambda _: False)
    assert torch.equal(replayed, model.generate(ids, num_beams=3, max_new_tokens=30))


def test_the_compiled_loop_example(make_pair, device):
    greedy = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "compiled_loop.py"))["greedy"]
    (model, reference), ids = make_pair(compile=True), random_ids(300, device=device)
    assert torch.equal(greedy(model, ids, 10)[0], reference.greedy(ids[0], [(0, 299)], 10)[300:])
