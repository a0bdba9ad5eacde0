"""Decodes a layer's archives for one pass."""

from typing import Any

from torch import Tensor

from flexdkv.hf.engine import Engine
from flexdkv.methods.seams import Reader
from flexdkv.pool.compiling import kernel
from flexdkv.pool.layout import LayerState, Layout
from flexdkv.pool.scratch import keep_writes, with_scratch


class Reading:
    def __init__(self, engine: Engine, readers: list[Reader] | None) -> None:
        """With no readers, every token is read."""
        self.engine, self.readers = engine, readers
        self._decoded: list[list[tuple[Tensor, Tensor]]] = []  # per sequence and archive

    def open(self, layout: Layout, layer: int) -> LayerState:
        """What attention reads in this layer."""
        codec, self._decoded = self.engine.codec, []
        if codec is None or not any(archive.tokens for own in layout.archives for archive in own):
            return layout.state()
        page = layout.pool.pages[0]

        def launch(function: Any, *arguments: Any) -> Any:
            compiled = self.engine.compiles(page.device.type)
            return (kernel(function, page.device.type) if compiled else function)(*arguments)

        for sequence, archives in enumerate(layout.archives):
            picks = self.readers[sequence].picks(layer) if self.readers else None
            self._decoded.append(
                [
                    codec.decode(archive, layer, picks, launch)
                    if archive.tokens
                    else (page.new_empty(archive.heads, 0, page.shape[-1]),) * 2
                    for archive in archives
                ]
            )
        return with_scratch(layout, [pair for own in self._decoded for pair in own])

    def close(self, layout: Layout, layer: int, state: LayerState, q: Tensor) -> None:
        """After attention with the queries q [B, Hq, T, D]."""
        if not self._decoded:
            return
        keep_writes(layout, state)
        for reader, own, query in zip(self.readers or (), self._decoded, q, strict=False):
            if len(own) == 1 and own[0][0].numel():
                reader.observe(layer, query[:, 0], own[0][0])
        self._decoded = []
