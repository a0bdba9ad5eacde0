"""A CUDA card without the hardware. This file knows nothing of flexdkv.

Inductor lowers a function of fake CUDA tensors to Triton. Each kernel is then built for the card, and its
outputs mean nothing; or, with TRITON_INTERPRET=1, it is run on the CPU tensors behind the fake ones.
It patches private parts of torch 2.13 on Linux.
"""

import ctypes
import os
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GridExpr
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime import driver, interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

INTERPRET = os.environ.get("TRITON_INTERPRET") == "1"  # Triton reads this once, on import

# The interpreter lacks CUDA's maths library.
_LIBDEVICE = {
    name: getattr(np, name)
    for name in (
        "exp",
        "exp2",
        "log",
        "log2",
        "sqrt",
        "tanh",
        "floor",
        "signbit",
        "isnan",
        "isinf",
        "cos",
        "sin",
    )
} | {"nearbyint": np.rint, "rsqrt": lambda x: 1 / np.sqrt(x)}

# It holds these as bits. It cannot multiply them, and rounds to them wrongly.
_NARROW = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # the most bytes for one block
    threads: int  # on one multiprocessor


CARDS = {
    "T4": Card((7, 5), 40, 64 * 1024, 1024),
    "A100": Card((8, 0), 108, 163 * 1024, 2048),
    "L4": Card((8, 9), 58, 99 * 1024, 1536),
    "H100": Card((9, 0), 132, 227 * 1024, 2048),
}


class Launch(NamedTuple):
    name: str
    template: str | None  # FlexAttention's "decoding", "general" or "backward"
    grid: tuple[int, ...]
    shared_memory: int  # 0 if interpreted
    dtypes: dict[str, torch.dtype]  # of the arguments


class Gpu:
    """Hands out fake CUDA tensors, each backed by a CPU tensor, and records what compiled code does."""

    def __init__(self, card):
        self.card, self._mode = card, FakeTensorMode(allow_non_fake_inputs=True)
        self._real, self._reachable, self._patched = {}, None, set()
        self.launches, self.buffers, self.sources = [], [], []  # Launches, meta tensors, generated modules

    def put(self, tree):
        """Every tensor in `tree` on the card, with its marks and aliases. Kernels write through to it."""
        storages, fakes = {}, {}

        def put(real):
            if id(real) not in fakes:
                storage = real.untyped_storage()
                if storage not in storages:
                    storages[storage] = torch.UntypedStorage(storage.nbytes(), device="meta")
                meta = _view(storages[storage], real).requires_grad_(
                    isinstance(real, torch.nn.Parameter) and real.requires_grad
                )
                fake = fakes[id(real)] = FakeTensor(self._mode, meta, torch.device("cuda", 0))
                vars(fake).update({key: x for key, x in vars(real).items() if "dynamo" in key})
                if isinstance(real, torch.nn.Parameter):
                    fake._is_param = True
                self._real[fake.untyped_storage()] = storage
            return fakes[id(real)]

        return tree_map_only(torch.Tensor, put, tree)

    def get(self, tree):
        """The reverse of `put`, for views too. Eager arithmetic on a fake tensor computes no numbers."""
        return tree_map_only(FakeTensor, lambda x: _view(self._real[x.untyped_storage()], x), tree)

    def with_gradients(self, function):
        """`function` of CPU tensors, compiled for the card in both directions.

        Autograd refuses a device that it cannot find, so both graphs are traced on the CPU and then moved.
        """

        def moved(graph, _):
            for module in graph.modules():
                for node in module.graph.nodes:
                    node.kwargs = tree_map_only(torch.device, lambda _: torch.device("cuda", 0), node.kwargs)
                    node.args = tuple(
                        x | {"OUTPUT_LOGSUMEXP": True} if isinstance(x, dict) else x for x in node.args
                    )
                module.recompile()

            def run(arguments):
                arguments = self.put(arguments)
                with _disable_current_modes():  # AOTAutograd watches a graph's first run
                    return self.get(torch._inductor.compile(graph, arguments)(*arguments))

            run._boxed_call = True
            return run

        return torch.compile(function, backend=aot_autograd(fw_compiler=moved), dynamic=False, fullgraph=True)

    def templates(self):
        """The launches of FlexAttention since this was last asked."""
        launches, self.launches = self.launches, []
        return [x for x in launches if x.template]

    def _allocate(self, shape, strides, dtype):
        self.buffers.append(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))
        buffer = torch.empty_strided(shape, strides, dtype=dtype)
        buffer.untyped_storage().fill_(255 if INTERPRET else 0)  # NaN shows a read before a write
        return buffer

    def _launch(self, kernel, *args, stream=None):
        config, shared = (kernel.configs[0], 0) if INTERPRET else kernel.chosen
        extra = kernel.inductor_meta.get("extra_launcher_args", ())  # a template's grid follows its arguments
        named = dict(zip(kernel.fn.arg_names, args[: len(args) - len(extra)], strict=False))
        sizes = dict(zip(extra, args[len(named) :], strict=True))
        if INTERPRET and not sizes:
            config = _few_blocks(config, named)
        grid = GridExpr.from_meta(kernel.inductor_meta, config).eval_slow(named | sizes)
        marks = {"arg_M": "decoding", "arg_DO": "backward", "arg_KV_IDX": "general"}
        template = next((name for mark, name in marks.items() if mark in named), None)
        tensors = {name: x for name, x in named.items() if isinstance(x, torch.Tensor)}
        dtypes = {name: x.dtype for name, x in tensors.items()}
        self.launches.append(Launch(kernel.fn.__name__, template, grid, shared, dtypes))
        if not INTERPRET:
            assert shared <= self.card.shared_memory, f"too much shared memory: {self.launches[-1]}"
            return
        storages = [x.untyped_storage() for x in tensors.values()]
        self._reachable = np.array([(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in storages], np.uint64)
        self._patched.clear()
        with np.errstate(all="ignore"):  # masked lanes hold infinities
            kernel.fn[grid](**named, **config.kwargs)

    def _check_addresses(self, pointers, mask):
        """A load or a store must lie within one of the kernel's arguments."""
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            start, end = self._reachable.T
            assert ((start <= used.min()) & (used.max() < end)).any(), "a kernel went out of bounds"


def _few_blocks(config, arguments):
    """The interpreter's time goes by blocks, so make them large."""
    sizes = dict(config.kwargs)
    if "XBLOCK" in sizes and "xnumel" in arguments and "YBLOCK" not in sizes:
        reduced = triton.next_power_of_2(arguments.get("r0_numel", 1))
        if "R0_BLOCK" in sizes:
            sizes["R0_BLOCK"] = reduced = min(reduced, 2048)
        sizes["XBLOCK"] = min(triton.next_power_of_2(arguments["xnumel"]), 4096, 2**19 // reduced)
    return triton.Config(sizes)


def _view(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _precompile(kernel, *args, **kwargs):
    """Build a cubin for the first of Inductor's tilings. A template has only one."""
    if not INTERPRET and not hasattr(kernel, "chosen"):  # graphs may share a kernel
        kernel.configs = kernel.configs[:1]
        kernel._precompile_worker()
        (built,) = kernel.compile_results
        kernel.chosen = built.config, built.kernel.metadata.shared


def _by_numpy(function, x):
    data = function(x.handle.data)
    if data.dtype == bool:
        return tl.tensor(TensorHandle(data, tl.int1), tl.block_type(tl.int1, x.shape) if x.shape else tl.int1)
    return tl.tensor(TensorHandle(data.astype(x.handle.data.dtype), x.handle.dtype), x.type)


def _widened(x):
    if x.dtype.scalar not in _NARROW:
        return x
    return TensorHandle(torch.tensor(x.data).view(_NARROW[x.dtype.scalar]).float().numpy(), tl.float32)


def _cast(builder, x, to, rounding=None):
    data, to = _widened(x).data, to.scalar
    if to in _NARROW:
        bits = torch.uint16 if to == tl.bfloat16 else torch.uint8
        return TensorHandle(torch.tensor(data).to(_NARROW[to]).view(bits).numpy(), to)
    return TensorHandle(data.astype(interpreter._get_np_dtype(to)), to)


def _dot(builder, a, b, total, *precision):
    a, b = (_widened(x).data.astype(total.data.dtype) for x in (a, b))
    return TensorHandle(a @ b + total.data, total.dtype.scalar)


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return function(*args, **kwargs)


def _stubs(gpu):
    """(owner, attribute, replacement) for all that would touch a device."""
    card, (major, minor) = gpu.card, gpu.card.capability
    properties = SimpleNamespace(
        name="fake",
        gcnArchName="fake",  # a build without CUDA reads this for its cache key
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors,
        max_threads_per_multi_processor=card.threads,
        shared_memory_per_block_optin=card.shared_memory,
        warp_size=32,
        regs_per_multiprocessor=65536,
    )
    target = GPUTarget("cuda", 10 * major + minor, 32)
    load, fold = GraphLowering.compile_to_module, joint_graph.constant_fold_uniform_value
    read, write = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def load_for_cpu(graph):
        module = load(graph)
        call, module.empty_strided_cuda = module.call, gpu._allocate
        module.call = lambda inputs: gpu.put(call(gpu.get(inputs)))
        gpu.sources.append(Path(module.__file__).read_text())
        return module

    def fold_on_cpu(graph):
        with _OnCpu():
            fold(graph)

    def call_inner(function, *args, **kwargs):
        if function.fn.__module__ not in gpu._patched:  # Triton would patch its language on every call
            gpu._patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    def checked_read(builder, pointers, mask, *rest):
        gpu._check_addresses(pointers, mask)
        return read(builder, pointers, mask, *rest)

    def checked_write(builder, pointers, value, mask, *rest):
        gpu._check_addresses(pointers, mask)
        return write(builder, pointers, value, mask, *rest)

    return [
        # Tiles and splits follow from these. `is_available` stays False, so that nothing else seeks a driver.
        (torch.cuda, "get_device_properties", lambda device=None: properties),
        (torch.cuda, "get_device_capability", lambda device=None: (major, minor)),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "_lazy_init", lambda: None),  # any `device="cuda"` argument calls it
        # Inductor asks these whether it may use Triton, and bfloat16.
        (CudaInterface, "is_available", lambda: True),
        (CudaInterface, "get_device_properties", lambda device=None: properties),
        (CudaInterface.Worker, "get_device_properties", lambda device=None: properties),
        (CudaInterface, "is_bf16_supported", lambda including_emulation=True: major >= 8),
        (
            sys.modules[flex_attention.__module__],
            "_validate_device",
            lambda *tensors: None,
        ),  # for `with_gradients`
        # Constant folding makes real tensors. It rewrites index arithmetic, so it must stay on.
        (joint_graph, "constant_fold_uniform_value", fold_on_cpu),
        # Triton's driver needs libcuda; its compiler needs only a target.
        (driver, "_active", SimpleNamespace(get_current_target=lambda: target)),
        (triton_helpers, "set_driver_to_gpu", lambda: None),
        # The generated module runs on the CPU tensors: it selects no device or stream, and loads no cubin.
        (GraphLowering, "compile_to_module", load_for_cpu),
        (torch.cuda, "_DeviceGuard", nullcontext),
        (torch.cuda, "set_device", lambda device: None),
        (torch._C, "_cuda_getCurrentRawStream", lambda device: 0),
        (CachingAutotuner, "precompile", _precompile),
        (CachingAutotuner, "run", lambda *args, **kwargs: gpu._launch(*args, **kwargs)),
        (InterpretedFunction, "__call__", call_inner),
        (interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)),
        (InterpreterBuilder, "cast_impl", _cast),
        (InterpreterBuilder, "create_fp_to_fp", _cast),
        (InterpreterBuilder, "create_dot", _dot),
        (InterpreterBuilder, "create_masked_load", checked_read),
        (InterpreterBuilder, "create_masked_store", checked_write),
        *(
            (libdevice, key, partial(_by_numpy, function))
            for key, function in _LIBDEVICE.items()
            if INTERPRET
        ),
    ]


@contextmanager
def pretend(card):
    """Inside, `torch.compile` lowers for this card whatever it is given through `Gpu.put`."""
    gpu = Gpu(card)
    settings = {
        "compile_threads": 1,  # a worker process would lack the stubs
        "fx_graph_cache": False,  # a cached graph would skip them
        "use_static_cuda_launcher": False,  # not in a CPU build
        "shape_padding": False,  # times matrix products on the device
    }
    with torch._inductor.utils.fresh_cache(), torch._inductor.config.patch(settings), ExitStack() as stack:
        for stub in _stubs(gpu):
            stack.enter_context(patch.object(*stub, create=True))
        # Indexing enters a C++ device guard, and a CPU build has none for CUDA. Lend it the CPU's, a no-op.
        c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")  # CPU, CUDA
        stack.callback(guards.__setitem__, 1, guards[1])
        guards[1] = guards[0]
        # These remember the last card.
        for forget in (torch._dynamo.reset, DeviceProperties.create.cache_clear, has_triton.cache_clear):
            forget()
            stack.callback(forget)
        yield gpu
