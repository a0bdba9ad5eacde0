"""`PackedCache`: the pools of all layers, as a transformers `Cache`."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from flexdkv.files import PathLike
from flexdkv.hf.cache_file import Contents, read_cache, write_cache
from flexdkv.hf.origin import Origin
from flexdkv.pool.attention import Step
from flexdkv.pool.compiling import per_sequence, resident
from flexdkv.pool.layout import REWIND, Layout
from flexdkv.pool.storage import BLOCK


class Request(NamedTuple):
    """What `generate` knows and a single forward pass cannot tell."""

    prompt_end: int  # tokens past this column are answers or drafts, and are never pruned
    copies: int  # beams or samples per prompt
    chunk: int | None  # prefill_chunk_size


class PackedCache(Cache):
    """A pruned KV cache. Get one from `flexdkv.prefill`, or from a patched model's output.

    Lengths count the tokens seen, not the tokens stored, so positions stay those of the dense model.
    """

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.info: dict[str, Any] = {}  # yours to fill with JSON; saved with the cache
        self.request: Request | None = None
        self._lock = threading.RLock()  # shared with forks, since they share the pools
        self.reset()

    def reset(self) -> None:
        self.layouts: list[Layout] = []
        self.origin: Origin | None = None
        self.position = torch.empty(0, dtype=torch.int32)  # [B]: real tokens seen
        self.graph: Any = None  # the captured decode step
        self.next_coding = 0  # a codec has nothing to do before this many columns
        self._seen = 0  # columns seen, padding included
        self._floor = 0  # crop stops here: tokens before it may be gone
        self._real: Tensor | None = None  # [B, columns]: zero on padding; later columns are all real
        self._room = 0  # tokens that every row can take without new blocks
        self._room_on_device = torch.zeros(1, dtype=torch.int32)
        self._reserved = False
        self._traced = False  # a user's compiled step has advanced only the device's counters
        self._shared = False
        self._torn = False

    @property
    def nbytes(self) -> int:
        """All storage held, spare room included. Forks share their pools, and each reports them whole."""
        held = [x for layout in self.layouts for x in layout.tensors()]
        if held:
            held += [self.position, self._room_on_device, *([] if self._real is None else [self._real])]
        storages = {(x.device, x.untyped_storage().data_ptr()): x.untyped_storage().nbytes() for x in held}
        return sum(storages.values())

    @property
    def croppable(self) -> int:
        """How many of the last tokens `crop` can remove."""
        return self.get_seq_length() - self._floor

    def fork(self) -> "PackedCache":
        """An independent cache with the same contents, which shares this one's blocks."""
        with self.exclusive():
            self._give_up_room()
            self._shared = True
            fork = copy.copy(self)
            fork.layouts = [layout.fork() for layout in self.layouts]
            fork.info, fork.request, fork.graph = dict(self.info), None, None
            fork._place(self.position.clone())
            return fork

    def reserve(self, tokens: int) -> None:
        """Make room for `tokens` more. Only a loop that you compile yourself needs to call this."""
        if tokens < 0:
            raise ValueError(f"cannot reserve {tokens} tokens")
        with self.exclusive():
            if tokens > self._room:
                positions = self.positions()
                for layout in self.layouts:
                    if layout.reserve(positions, tokens):
                        self._floor = max(self._floor, self._seen - REWIND)
                self._set_room(tokens)
            for layout in self.layouts:
                layout.state()

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, atomically."""
        with self.exclusive():
            if self.origin is None:
                raise ValueError("the cache is empty, so there is nothing to save")
            counts = self.positions(), self._seen, self._floor, self._real
            write_cache(path, Contents(self.origin, self.layouts, *counts, self.info))

    @classmethod
    def load(cls, path: PathLike) -> "PackedCache":
        """Read what `save` wrote. The cache moves to the model's devices when it is first used."""
        cache = cls()
        with cache.exclusive():
            cache.origin, cache.layouts, positions, cache._seen, cache._floor, cache._real, cache.info = (
                read_cache(path)
            )
            cache._place(torch.from_numpy(positions).int())
        return cache

    # transformers' Cache interface

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self._catch_up()
        return self._seen

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last `-tokens_to_remove` tokens."""
        count = -int(tokens_to_remove)
        with self.exclusive():
            if count < 0:
                raise ValueError(f"crop takes zero or a negative number of tokens, not {-count}")
            if count > self.croppable:
                raise ValueError(
                    f"cannot crop {count} tokens: only the last {self.croppable} are stored whole, "
                    "and those before them were pruned"
                )
            if count and count == self._seen:
                return self.reset()
            self._seen -= count
            self.position -= count
            if self._real is not None:
                self.position += (self._real[:, self._seen :] == 0).sum(1).to(self.position)
                self._real = self._real[:, : self._seen]
            if count and self._shared:  # the next write may fall in a block that a fork reads
                self._set_room(0)

    def batch_select_indices(self, indices: Tensor) -> None:
        with self.exclusive():
            if not self.layouts:
                return
            batch = self.batch_size
            sequences = torch.arange(batch)[torch.as_tensor(indices).cpu()]
            if sequences.ndim != 1 or not len(sequences):
                raise ValueError("select at least one sequence, with a one-dimensional index")
            self._shared, positions, order = True, self.positions(), sequences.numpy()
            if (
                self._room > 0
                and np.array_equal(positions, positions[order])
                and all(layout.pruned_alike(order) for layout in self.layouts)
            ):
                for layout in self.layouts:
                    layout.reorder(order, positions)
            else:
                self._give_up_room()
                for layout in self.layouts:
                    layout.select(order, batch)
            if self._real is not None:
                self._real = self._real[sequences]
            if len(sequences) == batch:
                self.position.copy_(self.position[sequences])
            else:
                self._place(self.position[sequences])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.position)).repeat_interleave(repeats))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)
        # What the next step would do first, but cannot inside a user's graph.
        self.make_room(1)
        self.reserve(0)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("a PackedCache works only with a model that flexdkv.patch has patched")

    @property
    def batch_size(self) -> int:
        return len(self.position) or -1

    @property
    def is_initialized(self) -> bool:
        return bool(self.layouts)

    def __len__(self) -> int:
        return len(self.layouts)

    def __deepcopy__(self, memo: Any) -> "PackedCache":
        return self.fork()

    def __repr__(self) -> str:
        return (
            f"PackedCache({len(self.position)} x {self.get_seq_length()} tokens, {self.nbytes / 1e6:.1f} MB)"
        )

    # For the forward pass

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the lock. Tensors made inside stay writable outside `torch.inference_mode`."""
        if self._torn:
            raise ValueError("this cache was interrupted while it stored a turn: prefill again")
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._catch_up()
            yield

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        """Around work that changes the layers one by one. An empty cache is simply emptied again."""
        was_empty = not self.layouts
        try:
            yield
        except BaseException:
            self.reset()
            self._torn = not was_empty
            raise

    def positions(self) -> np.ndarray:
        return self.position.cpu().numpy().astype(np.int64)

    def begin(self, origin: Origin, batch: int, device: torch.device) -> None:
        self.origin = origin
        self._place(torch.zeros(batch, dtype=torch.int32, device=device))

    def move(self, devices: list[torch.device]) -> None:
        """Put each layer on its device."""
        moved: dict[torch.device, dict[int, Tensor]] = {device: {} for device in devices}
        self.layouts = [
            layout.to(device, moved[device]) for layout, device in zip(self.layouts, devices, strict=True)
        ]
        self._place(self.position.to(devices[0]))

    def replace_layouts(self, layouts: list[Layout], *, whole_tail: int) -> None:
        """After a codec took tokens from the pools, leaving at least the last `whole_tail`."""
        self.layouts, self.graph = layouts, None
        self._floor = max(self._floor, self._seen - whole_tail)
        self._set_room(0)

    def make_room(self, tokens: int) -> None:
        if tokens > self._room:
            self.reserve(tokens + BLOCK - 1)

    def advance(self, step: Step) -> None:
        """Count a pass's tokens on the device, which compiled code can do; `record` counts them on the host."""
        self.position += step.position.shape[1] - step.pads
        self._room_on_device -= step.position.shape[1]

    def record(self, tokens: int, attention_mask: Tensor | None) -> None:
        self._seen += tokens
        self._room -= tokens
        if attention_mask is not None:
            self._real = attention_mask.to(torch.bool, copy=True)

    def finish_turn(self, step: Step, attention_mask: Tensor | None, *, pruned: bool) -> None:
        """After packing, which leaves every row a block of room."""
        self.advance(step)
        self.record(step.position.shape[1], attention_mask)
        self.graph = None
        if pruned:
            self._floor = self._seen
        self._set_room(BLOCK)
        self.reserve(0)

    def graph_key(self) -> object:
        """Changes when a captured step would no longer find its tensors."""
        states = (layout.state() for layout in self.layouts)
        tensors = [self.position, *(x for state in states for x in (state.pages[0], state.table))]
        # An upload replaces the lists of scratch blocks, and may follow a change of archives.
        return [(x.data_ptr(), x.shape) for x in tensors], [x.uploads for x in self.layouts if x.archives]

    def is_traceable(self) -> bool:
        """Whether a pass needs nothing from the host, so that it can join a user's graph."""
        return (
            self._reserved
            and self.request is None
            and not any(layout.stale or layout.archives for layout in self.layouts)
        )

    def enter_traced(self, tokens: int) -> None:
        self._traced = True
        torch._assert_async(
            self._room_on_device[0] >= tokens, "PackedCache is full: call cache.reserve(tokens) first"
        )

    def _catch_up(self) -> None:
        if self._traced:
            self._traced = False
            self.record(self._room - int(self._room_on_device), None)

    def _give_up_room(self) -> None:
        positions = self.positions()
        for layout in self.layouts:
            layout.release_spare(positions)
        self._set_room(0)

    def _set_room(self, tokens: int) -> None:
        self._room, self._reserved = tokens, tokens > 0
        self._room_on_device.fill_(tokens)

    def _place(self, position: Tensor) -> None:
        self.position = resident(per_sequence(position))
        self._room_on_device = resident(position.new_zeros(1))
        self._set_room(0)
