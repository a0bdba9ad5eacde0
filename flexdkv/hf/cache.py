"""`PackedCache`: a batch of paged sequences, as a transformers `Cache`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from transformers import Cache

from flexdkv.cache.batch import Batch
from flexdkv.cache.metadata import Metadata, per_sequence
from flexdkv.cache.migrate import from_version_1
from flexdkv.cache.origin import Origin
from flexdkv.cache.pages import PAGE
from flexdkv.cache.pool import Pool
from flexdkv.cache.serialize import FORMAT_VERSION, Tensors, from_tensors, require, to_tensors
from flexdkv.engine.runner import Request
from flexdkv.files import PathLike, read_tensors, write_tensors
from flexdkv.torch_private import resident


class Reservation(NamedTuple):
    """A cache as a user's compiled step sees it. The step counts its tokens on the device."""

    pool: Pool
    metadata: tuple[Metadata, ...]
    holds_all_tokens: bool  # none are in archives, which are decoded outside any graph
    lengths: Tensor  # int32 [B]
    room: Tensor  # int32 [1]


class PackedCache(Cache):
    """A pruned KV cache. Get one from `flexdkv.prefill`, or from a patched model's output.

    Lengths count the tokens seen, not the tokens stored, so positions stay those of the dense model.
    """

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.info: dict[str, Any] = {}  # yours to fill with JSON; saved with the cache
        self.request: Request | None = None
        self.pin: int | None = None  # `prefill`'s, while it runs
        self._lock = threading.RLock()  # shared with forks, since they share the pool
        self.reset()

    def reset(self) -> None:
        self.reservation: Reservation | None = None
        self.was_traced = False  # a user's compiled step has advanced only the reservation
        self.batch: Batch | None = None
        self.origin: Origin | None = None
        self.patch_key: object = None  # of the `patch` under which the cache was made or checked
        self._counters: tuple[Tensor, Tensor] | None = None  # from `reserve` on, at fixed addresses
        self._reserved_to = 0  # the column up to which `reserve` has promised room

    @property
    def nbytes(self) -> int:
        """All storage held, spare room included. Forks share their pool, and each reports it whole."""
        held = [*(self.batch.tensors() if self.batch else ()), *(self._counters or ())]
        storages = {(x.device, x.untyped_storage().data_ptr()): x.untyped_storage().nbytes() for x in held}
        return sum(storages.values())

    @property
    def croppable(self) -> int:
        """How many of the last tokens `crop` can remove, besides returning to the end of a turn."""
        return self.get_seq_length() - (self.batch.floor if self.batch else 0)

    def fork(self) -> "PackedCache":
        """An independent cache with the same contents, which shares this one's pages."""
        fork = PackedCache()
        with self.exclusive():
            if self.batch is not None:
                self.batch = replace(self.batch, room=0)  # first, since its last pages are about to be shared
                fork.batch, fork._lock = self.batch.forked(), self._lock
            fork.origin, fork.patch_key, fork.info = self.origin, self.patch_key, dict(self.info)
        return fork

    def reserve(self, tokens: int) -> None:
        """Make room for `tokens` more. Only a loop that you compile yourself needs to call this."""
        if tokens < 0:
            raise ValueError(f"cannot reserve {tokens} tokens")
        with self.exclusive():
            if self.batch is not None:
                self.batch = self.batch.reserved(tokens)
                self._reserved_to = max(self._reserved_to, self.batch.columns + tokens)
                self._counters = self._counters or self._new_counters(self.batch)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, atomically."""
        write_tensors(
            path, "cache", FORMAT_VERSION, *self._contents(), private=True
        )  # it gives its text away

    @classmethod
    def load(cls, path: PathLike) -> "PackedCache":
        """Read what `save` wrote. The cache moves to the model's devices when it is first used."""
        tensors, header, version = read_tensors(path, "cache", FORMAT_VERSION)
        try:
            return cls._from_contents(
                *(from_version_1(tensors, header) if version == 1 else (tensors, header))
            )
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is not a valid cache: {type(error).__name__}: {error}") from None

    # transformers' Cache interface

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self._catch_up()
        return self.batch.columns if self.batch else 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last `-tokens_to_remove` tokens."""
        count = -int(tokens_to_remove)
        with self.exclusive():
            if not 0 <= count <= self.get_seq_length():
                raise ValueError(
                    f"cannot crop {count} tokens of {self.get_seq_length()}: crop takes zero or a negative number"
                )
            if count == self.get_seq_length():
                return self.reset()
            if count and self.batch is not None:
                self.batch = self.batch.cropped(self.batch.columns - count)
                if not self.batch.metadata:  # it let go of pages
                    self.batch.pool.shrink()

    def batch_select_indices(self, indices: Tensor) -> None:
        with self.exclusive():
            if self.batch is None:
                return
            order = torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()]
            if order.ndim != 1 or not len(order):
                raise ValueError("select at least one sequence, with a one-dimensional index")
            if order.tolist() != list(range(self.batch_size)):
                self.batch = self.batch.selected(order.numpy())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)
        if self.request is None:  # what the next step would do first, but cannot inside a user's graph
            self.reserve(1 if self._reserved_to > self.get_seq_length() else PAGE)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("a PackedCache works only with a model that flexdkv.patch has patched")

    @property
    def batch_size(self) -> int:
        return len(self.batch.sequences) if self.batch else -1

    @property
    def is_initialized(self) -> bool:
        return self.batch is not None

    def __len__(self) -> int:
        return len(self.batch.pool.layers) if self.batch else 0

    def __copy__(self) -> "PackedCache":
        return self.fork()

    def __deepcopy__(self, memo: Any) -> "PackedCache":
        return self.fork()

    def __reduce__(self) -> Any:
        if self.batch is None:
            return PackedCache, ()
        tensors, header = self._contents()  # as bytes, since pickle cannot load an fp8 tensor
        return PackedCache._from_bytes, (
            safetensors.torch.save({n: x.contiguous() for n, x in tensors.items()}),
            header,
        )

    def __repr__(self) -> str:
        return f"PackedCache({max(self.batch_size, 0)} x {self.get_seq_length()} tokens, {self.nbytes / 1e6:.1f} MB)"

    # For the adapter

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Around any change. Tensors made inside stay writable outside `torch.inference_mode`."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._catch_up()
            self.reservation = None
            try:
                yield
                if self.batch is not None and self._reserved_to > self.batch.columns:
                    self.batch = self.batch.reserved(self._reserved_to - self.batch.columns)
            finally:
                self._renew_reservation()

    def _renew_reservation(self) -> None:
        batch = self.batch
        if self._counters is None or batch is None or not batch.room:
            return
        if len(self._counters[0]) != len(batch.lengths) or self._counters[0].device != batch.pool.device:
            self._counters = self._new_counters(batch)
        self._counters[0].copy_(torch.from_numpy(batch.lengths))
        self._counters[1].fill_(batch.room)
        has_archives = any(any(sequence.archives) for sequence in batch.sequences)
        self.reservation = Reservation(batch.pool, batch.metadata, not has_archives, *self._counters)

    @staticmethod
    def _new_counters(batch: Batch) -> tuple[Tensor, Tensor]:
        lengths, room = (
            torch.zeros(n, dtype=torch.int32, device=batch.pool.device) for n in (len(batch.lengths), 1)
        )
        return resident(per_sequence(lengths)), resident(room)

    def _catch_up(self) -> None:
        """Count on the host what a user's compiled steps have added. Doing so twice does no harm."""
        if self.was_traced and self.batch is not None and self.reservation is not None:
            added = self.reservation.lengths.cpu().numpy() - self.batch.lengths
            steps = self.batch.room - int(self.reservation.room)
            self.batch = self.batch.advanced(np.arange(steps) >= steps - added[:, None], is_turn=False)
        self.was_traced = False

    def _contents(self) -> tuple[Tensors, dict[str, Any]]:
        with self.exclusive():
            if self.batch is None or self.origin is None:
                raise ValueError("the cache is empty, so there is nothing to save")
            tensors, header = to_tensors(self.batch, self.origin)
            return tensors, header | {"info": self.info}

    @classmethod
    def _from_bytes(cls, data: bytes, header: dict[str, Any]) -> "PackedCache":
        return cls._from_contents(safetensors.torch.load(data), header)

    @classmethod
    def _from_contents(cls, tensors: Tensors, header: dict[str, Any]) -> "PackedCache":
        cache = cls()
        require(isinstance(header["info"], dict), "info")
        with cache.exclusive():
            (cache.batch, cache.origin), cache.info = from_tensors(tensors, header), header["info"]
        return cache
