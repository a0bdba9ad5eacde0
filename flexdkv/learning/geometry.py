"""Block, sink and recent window for a length."""

import torch

from flexdkv.architecture import Architecture
from flexdkv.pattern import Pattern

QUESTION_ROOM = 64  # positions left in the model's window for a question and its answer


def blank_pattern(
    architecture: Architecture,
    length: int,
    block: int | None = None,
    sink: int | None = None,
    recent: int | None = None,
) -> Pattern:
    """A pattern that reaches `length` and keeps no bin. From 32K up, the defaults are the paper's."""
    if block is None:
        block = 32 if length < 4096 else 64 if length < 16384 else 128
    if sink is None:
        sink = block
    if recent is None:
        recent = min(max(128, length // 1024 * 32), 1024)
    if block < 1 or sink < 0 or recent < 1:
        raise ValueError(
            f"block and recent must be positive and sink not negative, not {block}, {recent}, {sink}"
        )
    if length < sink + recent + 2 * block:
        raise ValueError(
            f"length {length} leaves nothing to learn: sink, recent window and two bins take "
            f"{sink + recent + 2 * block} tokens"
        )
    if None not in architecture.windows:
        raise ValueError("every layer of this model has a sliding window, so there is nothing to prune")
    bits = torch.zeros(architecture.layers, architecture.kv_heads, -((sink + recent - length) // block))
    return Pattern(bits, block, sink, recent, architecture=architecture)
