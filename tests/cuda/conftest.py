"""`nox -s cuda` runs these twice: TRITON_INTERPRET=0 builds the kernels, and 1 interprets them."""

import os

_OWN = {"0": "test_built", "1": "test_interpreted"}.get(os.environ.get("TRITON_INTERPRET"))


def pytest_ignore_collect(collection_path):
    if collection_path.name.startswith("test_") and collection_path.stem != _OWN:
        return True
