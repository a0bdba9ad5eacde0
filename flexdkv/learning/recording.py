"""Prefilled documents, kept for reuse within a memory limit."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flexdkv.hf.context import Context, record_context
from flexdkv.hf.routing import find_decoder
from flexdkv.hf.support import input_device


@dataclass(frozen=True)
class Recording:
    """A document's dense pass. Any prefix of it is a context, and what follows is the dense model's view."""

    ids: list[int]
    context: Context
    hidden: Tensor  # [tokens, width], the input of the output layer

    @property
    def nbytes(self) -> int:
        return self.hidden.nbytes + sum(k.nbytes + v.nbytes for k, v in self.context)


def record(model: nn.Module, ids: list[int]) -> Recording:
    outputs = []
    with find_decoder(model).register_forward_hook(lambda _, __, out: outputs.append(out.last_hidden_state)):
        context = record_context(model, torch.tensor([ids], device=input_device(model)))
    return Recording(ids, context, outputs[0][0])


class Recordings:
    """Keeps the first recordings that fit in `limit` bytes, and the latest one besides.

    Documents come round in a cycle, in which evicting the least recently used would never give a hit.
    """

    def __init__(self, model: nn.Module, limit: float) -> None:
        self.model, self.room, self.prefills = model, limit, 0
        self._kept: dict[tuple[int, ...], Recording] = {}
        self._latest: Recording | None = None

    def __getitem__(self, ids: list[int]) -> Recording:
        if self._latest is None or self._latest.ids != ids:
            self._latest = None  # freed before its successor is made
            self._latest = self._kept.get(tuple(ids)) or self._record(ids)
        return self._latest

    def clear(self) -> None:
        self.room += sum(recording.nbytes for recording in self._kept.values())
        self._kept, self._latest = {}, None

    def _record(self, ids: list[int]) -> Recording:
        recording = record(self.model, ids)
        self.prefills += 1
        if recording.nbytes <= self.room:
            self.room -= recording.nbytes
            self._kept[tuple(ids)] = recording
        return recording
