import os

import pytest
from fuzzing import memory_cap  # noqa: F401
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking would repeat a failed compilation for minutes
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    """Where the property tests run; the GPU job sets FLEXDKV_TEST_DEVICE=cuda."""
    return os.environ.get("FLEXDKV_TEST_DEVICE", "cpu")
