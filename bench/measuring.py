"""Timing and peak memory. Imports nothing of flexdkv, so that a peer's environment can use it too."""

import ctypes
import re
import time
from contextlib import contextmanager
from pathlib import Path

import torch


def synchronised(function):
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return result

    return call


class Stopwatch:
    """A streamer that splits a `generate` call into its prefill and its decoding."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass

    def figures(self):
        start, first, *later = self.times
        return {"prefill_s": first - start, "ms_per_token": 1000 * (later[-1] - first) / len(later)}


@contextmanager
def peak_memory(figures):
    """Sets `peak_mb`: all that is allocated on a GPU, or on Linux how far the process's resident size rose."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        yield
        figures["peak_mb"] = torch.cuda.max_memory_allocated() / 1e6
        return

    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    yield
    figures["peak_mb"] = (status("VmHWM") - before) / 1e6
