"""Long jobs: joining torchrun's other processes, and reporting progress."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from flexdkv.cli.console import console, progress_bar, say
from flexdkv.cli.models import check_model_name


def start_job(model: str) -> None:
    """What a long command does first, since importing torch alone takes seconds."""
    check_model_name(model)
    if os.environ.get("RANK", "0") == "0":
        say(f"Loading {model}")
    _join_processes()


def _join_processes() -> None:
    """Join the other processes under torchrun. Gloo is enough on any device: only gate gradients travel."""
    import torch.distributed as dist

    # The group lasts until exit: a second one would meet the first's addresses in torchrun's store, and hang.
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        dist.init_process_group("gloo", timeout=timedelta(hours=6))  # one may wait for a round of prefills
        atexit.register(dist.destroy_process_group)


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
                say(f"{stage} {done}/{total}" + (f", about {left:.0f} s left" if left else ""))

        yield report
