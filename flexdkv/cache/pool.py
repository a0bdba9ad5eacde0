"""The memory behind the pages of every layer. Forks of a cache share it."""

import mmap

import numpy as np
import torch
from torch import Tensor

from flexdkv import devices
from flexdkv.cache.allocator import Allocator
from flexdkv.cache.pages import PAGE, Pages
from flexdkv.cache.quantize import Format
from flexdkv.torch_private import resident, varying

MAX_ELEMENTS = 2**31  # kernels compute offsets into a layer's keys in 32 bits
_DOUBLING_BYTES = 2**23  # a reused layer of fewer keys doubles as it grows; a larger one adds a quarter
_MIN_ADDRESSES = 2**24  # bytes of address space behind each tensor on a CPU


class Pool:
    """Every stored value is finite, so a slot that attention masks is harmless whatever it once held.

    On a CPU a layer is as large as its pages in use, and grows in place into address space that costs no
    memory. On a GPU growing is a copy, so a layer has spare pages.
    """

    def __init__(self, format: Format, heads: int, windows: tuple[int | None, ...]) -> None:
        self.format, self.heads, self.windows = format, heads, windows
        self.allocator = Allocator(len(windows))
        self.layers: dict[int, Pages] = {}
        self.spare_pages = 0  # what a GPU's layer leaves free when it moves
        self.is_reused = False  # by later requests, so it never shrinks, and grows in large steps
        self._mappings: dict[tuple[int, str], mmap.mmap] = {}

    @property
    def device(self) -> torch.device:
        """The first layer's."""
        return self.layers[0].keys.device

    def add_layer(self, layer: int, like: Pages, device: torch.device) -> None:
        """Start a layer for pages like these, unless it holds such pages already."""
        held = self.layers.get(layer)
        if held is None or (held.keys.dtype, held.keys.device) != (like.keys.dtype, device):
            self.layers[layer] = like.map(lambda x: x.new_empty(0, PAGE, *x.shape[2:], device=device))

    def allocate(self, layer: int, count: int) -> np.ndarray:
        """Free pages, which a sequence must list before this layer is asked again."""
        pages = self.allocator.free_pages(layer, count)
        self.fit(layer, int(pages.max(initial=0)) + 1)
        return pages

    def fit(self, layer: int, at_least: int = 0) -> None:
        """Grow or shrink a layer to hold the pages in use."""
        old = self.layers[layer]
        needed, size = max(self.allocator.end(layer), at_least, 2), len(old.keys)
        most = (MAX_ELEMENTS - 1) // (PAGE * old.keys.shape[-1] * (1 if old.value_scale is None else 2))
        if needed > most:
            raise ValueError(
                f"one layer's cache would need {needed * PAGE:,} slots, past the 2^31 elements that the "
                "kernels can address: use a smaller batch or a smaller keep"
            )
        wanted = needed if old.keys.is_cpu else needed + max(needed // 32, self.spare_pages)
        if needed <= size and (self.is_reused or size <= (wanted if old.keys.is_cpu else 1.25 * wanted)):
            return
        step = max(size // 4, min(size, _DOUBLING_BYTES // (PAGE * old.keys.shape[-1] * old.keys.itemsize)))
        size = min(max(wanted, size + step) if self.is_reused else wanted, most)
        self._place(layer, size, old.keys.device)

    def move(self, layer: int, device: torch.device) -> None:
        self._place(layer, len(self.layers[layer].keys), device)

    def shrink(self) -> None:
        for layer in self.layers:
            self.fit(layer)

    def copy(self, layer: int, source: np.ndarray, target: np.ndarray) -> None:
        sources, targets = self.index(layer, source), self.index(layer, target)
        for stored in self.layers[layer].tensors():
            stored[targets] = stored[sources]

    def index(self, layer: int, array: np.ndarray) -> Tensor:
        """`array` on the layer's device."""
        return torch.from_numpy(array).to(self.layers[layer].keys.device)

    def _place(self, layer: int, size: int, device: torch.device) -> None:
        held = {name: x for name, x in self.layers[layer]._asdict().items() if x is not None}
        self.layers[layer] = Pages(
            **{name: self._resized(layer, name, x, size, device) for name, x in held.items()}
        )

    def _resized(self, layer: int, name: str, old: Tensor, size: int, device: torch.device) -> Tensor:
        shape, page_elements = (size, *old.shape[1:]), old.shape[1:].numel()
        strides = (page_elements, *old.shape[2:], 1)
        if name == "keys" and devices.card_of(device) is None:  # a CPU multiplies a page's slots at once
            strides = (page_elements, 1, PAGE)
        nbytes, mapping = size * page_elements * old.itemsize, self._mappings.get((layer, name))
        if device.type != "cpu":
            memory = torch.zeros(nbytes, dtype=torch.uint8, device=device)
            self._mappings.pop((layer, name), None)
        else:
            if mapping is None or nbytes > len(mapping) - mmap.PAGESIZE:
                mapping = mmap.mmap(-1, max(4 * nbytes, _MIN_ADDRESSES), access=mmap.ACCESS_COPY)
                self._mappings[layer, name] = mapping
            if size < len(old) and hasattr(mmap, "MADV_DONTNEED"):  # gives the memory back
                mapping.madvise(mmap.MADV_DONTNEED, nbytes + -nbytes % mmap.PAGESIZE)
            memory = torch.frombuffer(mapping, dtype=torch.uint8, count=nbytes)
        new = old.new_empty(0, device=device).set_(memory.untyped_storage(), 0, shape, strides)
        if new.data_ptr() != old.data_ptr():
            new[: len(old)] = old[:size]
        return resident(varying(new, 0))
