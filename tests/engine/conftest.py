import pytest
from reference import Reference
from tiny import random_pattern, tiny_model

import flexdkv


@pytest.fixture(params=[False, True], ids=["plain", "compiled"])
def compiled(request):
    return request.param


@pytest.fixture
def make_pair(device):
    """Makes a patched tiny model and its reference."""

    def make(family="llama", *, pattern=None, compile=False, **config):
        model, pattern = tiny_model(family, device=device, **config), pattern or random_pattern()
        reference = Reference(model, pattern)
        return flexdkv.patch(model, pattern, compile=compile), reference

    return make


@pytest.fixture
def pair(make_pair, compiled):
    return make_pair(compile=compiled)
