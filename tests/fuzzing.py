"""Seeded mutants of a file's fields, and a cap on the memory that reading one may take."""

import copy
import random
import re
import sys
from pathlib import Path

import pytest
import torch

from flexdkv.files import write_tensors

ODD = [None, True, -1, 0, 3, 2**31 - 1, 10**400, 1.5, float("nan"), "", "x\x1b", [], [[]], [1], {}, {"a": 1}]
RESHAPED = [
    lambda x: x[:0],
    lambda x: x[:1],
    lambda x: x[..., :1],
    lambda x: x[None],
    lambda x: x.flatten()[0] if x.numel() else x.new_zeros(()),
    lambda x: x.long(),
    lambda x: (x.float() + 10**9).to(x.dtype),
    lambda x: (x.float() - 1).to(x.dtype),
    lambda x: x.to(torch.float8_e4m3fn),
    lambda x: x.to(torch.complex64),
    lambda x: x * torch.nan,
]


@pytest.fixture
def memory_cap():
    if sys.platform != "linux":
        pytest.skip("the cap is Linux's")
    import resource

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a new thread's stack would count
    resource.setrlimit(resource.RLIMIT_DATA, (used + 512 * 2**20, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    torch.set_num_threads(threads)


def mutants(content, count=500):
    """Copies with one field, at any depth, removed, doubled or made odd."""
    rng = random.Random(0)

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    for _ in range(count):
        mutant = copy.deepcopy(content)
        node, key = rng.choice(list(places(mutant)))
        if (draw := rng.random()) < 0.1:
            del node[key]
        elif draw < 0.2:
            node.update(spare=copy.deepcopy(node[key])) if isinstance(node, dict) else node.append(node[key])
        else:
            node[key] = rng.choice(RESHAPED)(node[key]) if torch.is_tensor(node[key]) else rng.choice(ODD)
        yield mutant


def count_refusals(contents, use):
    refused = 0
    for content in contents:
        try:
            use(content)
        except ValueError:
            refused += 1
    return refused


def own_mutants(path, kind, tensors, header, version=1, counts=(500, 150)):
    """The path, each time holding another mutant under a good checksum."""
    for odd in mutants(header, counts[0]):
        write_tensors(path, kind, version, tensors, odd)
        yield path
    for odd in mutants(tensors, counts[1]):
        write_tensors(path, kind, version, odd, header)
        yield path
