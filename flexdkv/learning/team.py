"""The processes that learn together: those of `torch.distributed`'s default group, or just this one."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch.distributed as dist

T = TypeVar("T")


class Team:
    """Only gate-sized values travel, so they go as objects, which works on every backend."""

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, work: Sequence[T]) -> Sequence[T]:
        """This process's part of `work`."""
        return work[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, compute: Callable[[], T]) -> T:
        """What `compute` gives in the leading process. If it refuses its input, every process raises."""
        value: T | Exception | None = None
        if self.leads:
            try:
                value = compute()
            except (ValueError, OSError) as error:
                value = error
        value = self.gather(value)[0]
        if isinstance(value, Exception):
            raise value
        return cast(T, value)
