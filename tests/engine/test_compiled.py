"""The compiled step: what it allocates, when it compiles, and users' own graphs."""

import gc
import random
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

import flexdkv
from flexdkv import torch_private
from flexdkv.engine import compile as compiling
from flexdkv.engine.linear import head_forward


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


@torch.no_grad()
def test_a_step_is_one_graph_a_layer_and_copies_no_pool(make_pair, device):
    model, ids = make_pair(pattern=random_pattern(keep=1), compile=True)[0], random_ids(6000, device=device)
    cache = flexdkv.prefill(model, ids)
    model(ids[:, :1], cache=cache.fork())
    cache.reserve(1)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model(ids[:, :1], cache=cache)
    events = profiler.events()
    assert sum(event.name.startswith("Torch-Compiled Region") for event in events) == 2
    pool = cache.batch.pool.layers[0].keys.nbytes
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        model(ids[:, :1], cache=cache)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < pool
    # No buffer of the generated code has the pool's shape.
    torch._dynamo.reset()
    _, sources = run_and_get_code(lambda: model(ids[:, :1], cache=cache.fork()))
    allocations = [line for source in sources for line in source.splitlines() if "= empty_strided" in line]
    assert allocations
    assert not [line for line in allocations if "64, 16)" in line or "1024*s" in line]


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

    monkeypatch.setattr(torch_private, "inductor", inductor)
    monkeypatch.setattr(compiling, "_QUIET_SECONDS", 0 if slow else 600)
    compiling._announce_compilation.cache_clear()
    assert compiling.run_compiled(lambda x: x + 1, torch.device("cpu"), torch.ones(2)).tolist() == [2, 2]
    assert ("compiling kernels" in caplog.text) == slow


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


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"), [(torch.bfloat16, None), (torch.float32, "int8"), (torch.float32, "int4")]
)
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
        assert cache.reservation.room > 0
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


def test_a_layer_that_cannot_be_traced_says_so_and_stays_right(make_pair, device):
    model, reference = make_pair(compile=True)
    model.model.layers[0].mlp.register_forward_hook(torch.compiler.disable(lambda *_: None))
    with pytest.warns(UserWarning, match="compiles only its attention") as caught:
        assert_generates(model, reference, random_ids(300, device=device), [(0, 300)])
    assert len(caught) == 1


def test_the_compiled_loop_example(make_pair, device):
    greedy = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "compiled_loop.py"))["greedy"]
    (model, reference), ids = make_pair(compile=True), random_ids(300, device=device)
    assert torch.equal(greedy(model, ids, 10)[0], reference.greedy(ids[0], [(0, 299)], 10)[300:])


@torch.no_grad()
def test_steps_of_a_loop_follow_changes_to_the_model_and_to_its_inputs(make_pair, device):
    """A step may repeat the last one's compiled calls unguarded, and must notice when it may not."""
    (model, reference), ids = make_pair(compile=True), random_ids(310, device=device)
    cache, embedded = flexdkv.prefill(model, ids[:, :300]), model.get_input_embeddings()(ids)
    strided = embedded.repeat_interleave(2, -1)[..., ::2]
    for column in range(300, 310):
        if column == 304:  # after the last layer's attention, so that the cache stays the reference's
            for owner in (model, reference.model):
                projection = owner.model.layers[1].mlp.down_proj
                projection.weight = torch.nn.Parameter(projection.weight * 2)
        inputs = (embedded if column < 308 else strided)[:, column : column + 1]
        logits = model(inputs_embeds=inputs, cache=cache).logits
        assert_close(logits[0, 0], reference.logits(ids[0], [(0, 300)])[column])
