"""The decode step as one CUDA graph. Without it, launching kernels takes longer than running them."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flexdkv.cache.batch import Batch
from flexdkv.cache.metadata import Metadata
from flexdkv.cache.pool import Pool
from flexdkv.engine.extend import Extend
from flexdkv.engine.settings import Settings
from flexdkv.engine.tokens import Decoder, Tokens
from flexdkv.methods.seams import Codec

_capture_lock = threading.Lock()
_generating_threads: list[int] = []


def on_ladder(sequences: int) -> int:
    """The batch size whose graph serves this many: 1, 2, 4, 8, and then each multiple of 8."""
    return 1 << (sequences - 1).bit_length() if sequences <= 8 else sequences + -sequences % 8


class CudaGraphs:
    """One model's graphs. Each lives as long as the pool that it reads, so it outlives a `generate` call."""

    def __init__(self) -> None:
        self._graphs: weakref.WeakKeyDictionary[Pool, dict[int, _Step]] = weakref.WeakKeyDictionary()
        self._has_failed = False

    def run(
        self,
        settings: Settings,
        codec: Codec | None,
        batch: Batch,
        decoder: Decoder,
        tokens: Tokens,
        positions: Tensor,
    ) -> Any:
        """The decoder's output, or None if this pass cannot be a graph. A graph is captured at its second step."""
        if tokens.length > 1 or self._has_failed or not (settings.whole_layers and on_gpu(settings, tokens)):
            return None
        if (signature := decoder.signature()) is None:
            return None
        archives = [sequence.archives for sequence in batch.sequences] if codec else None
        size = len(positions) if codec else on_ladder(len(positions))
        inputs = [tokens.inputs, tokens.position_ids, positions]
        pages = [(x.data_ptr(), len(x)) for own in batch.pool.layers.values() for x in own.tensors()]
        key = signature, pages, archives, [x if x is None else (x.ndim, x.dtype) for x in inputs]
        steps = self._graphs.setdefault(batch.pool, {})
        if size not in steps or steps[size].key != key or not steps[size].fits(batch.metadata):
            steps[size] = _Step(key, size, inputs, batch)
        step = steps[size]
        step.load(inputs, batch.metadata)

        def run() -> Any:
            extend = Extend(settings, codec, batch, step.metadata, step.inputs[2])
            step.keeps_alive = extend.archives.metadata
            return decoder.run(*step.inputs, extend.run_layer)  # type: ignore[call-arg]

        with _capture_lock:
            if step.is_warm and step.replay is None and set(_generating_threads) <= {threading.get_ident()}:
                try:
                    step.replay = capture(run, positions.device)
                except torch.OutOfMemoryError:  # which may pass, so a later step tries again
                    pass
                except RuntimeError as error:
                    self._has_failed = True
                    warnings.warn(
                        f"the decode step cannot be a CUDA graph ({str(error).splitlines()[0]}). Results are the "
                        "same, but decoding is slower.",
                        stacklevel=2,
                    )
        output = (step.replay or run)()  # the first run compiles
        step.is_warm = True
        # A copy, since the next replay overwrites the output.
        return type(output)(last_hidden_state=output.last_hidden_state[: len(positions)].clone())


class _Step:
    """A graph, and the buffers of fixed address that it reads. Sequences past the batch's are padding."""

    def __init__(self, key: object, size: int, inputs: list[Any], batch: Batch) -> None:
        self.key, self.is_warm = key, False
        self.replay: Callable[[], Any] | None = None
        self.keeps_alive: object = None
        self._loaded: object = None
        ids, position_ids, positions = inputs
        self.inputs: list[Any] = [
            ids.new_zeros(size, *ids.shape[1:]),
            None if position_ids is None else position_ids.new_zeros(*position_ids.shape[:-2], size, 1),
            positions.new_zeros(size, 1),
        ]
        self.metadata = [
            own.buffers(size * batch.pool.heads, len(batch.pool.layers[layer].keys), len(positions))
            for layer, own in enumerate(batch.metadata)
        ]

    def fits(self, metadata: tuple[Metadata, ...]) -> bool:
        return metadata is self._loaded or all(map(Metadata.can_hold, self.metadata, metadata))

    def load(self, inputs: list[Any], metadata: tuple[Metadata, ...]) -> None:
        ids, position_ids, positions = inputs
        self.inputs[0][: len(ids)] = ids
        if position_ids is not None:
            self.inputs[1][..., : len(ids), :] = position_ids
        self.inputs[2][: len(ids)] = positions
        if metadata is not self._loaded:
            self._loaded = None
            self.inputs[2][len(ids) :] = -1
            for buffers, own in zip(self.metadata, metadata, strict=True):
                buffers.load(own)
            self._loaded = metadata


def capture(run: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Record `run` without running it. `torch.cuda.graph` would also collect garbage and empty torch's cache."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.device(device), torch.cuda.stream(stream):
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                output = run()
            finally:
                graph.capture_end()
        except RuntimeError:  # the random generator stays in capture mode until a capture ends well
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=device)
            graph.capture_end()
            raise

    def replay() -> Any:
        graph.replay()
        return output

    return replay


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def generating() -> Iterator[None]:
    """Around a `generate` call. A capture takes over the device's random generator, so it must run alone."""
    with _capture_lock:
        _generating_threads.append(threading.get_ident())
    try:
        yield
    finally:
        _generating_threads.remove(threading.get_ident())


def on_gpu(settings: Settings, tokens: Tokens) -> bool:
    return tokens.inputs.is_cuda and settings.compiles(tokens.inputs.device, settings.dtype)
