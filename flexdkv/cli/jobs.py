"""Long jobs: joining torchrun's other processes, and reporting progress."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flexdkv.cli.console import console, progress_bar


@contextmanager
def process_group() -> Iterator[None]:
    """Join the other processes under torchrun. Gloo is enough on any device: only gate gradients travel."""
    from datetime import timedelta

    import torch.distributed as dist

    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    dist.init_process_group("gloo", timeout=timedelta(hours=6))  # one may wait for a whole round of prefills
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def reporting(shown: bool) -> Iterator[Any]:
    """A progress bar on a terminal; in a log, a line with the time left for each tenth of a stage."""
    if not shown:
        yield None
        return
    tasks: dict[str, Any] = {}
    with progress_bar() as bar:
        bar.speed_estimate_period = 600  # spans several prefills, which come in bursts

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage, total=total, completed=done)
            bar.update(tasks[stage], completed=done)
            if not console.is_terminal and done % -(-total // 10) == 0:
                left = bar.tasks[-1].time_remaining
                console.print(f"{stage} {done}/{total}" + (f", about {left:.0f} s left" if left else ""))

        yield report
