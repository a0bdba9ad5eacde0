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


@pytest.fixture(scope="session", autouse=True)
def _never_the_users_cache_folder(tmp_path_factory):
    """For fixtures that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLEXDKV_CACHE", str(tmp_path_factory.mktemp("stored")))
        yield


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test has its own, since tiny models of one seed are one model."""
    folder = tmp_path_factory.mktemp("stored")
    monkeypatch.setenv("FLEXDKV_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def device():
    """Where the property tests run; the GPU job sets FLEXDKV_TEST_DEVICE=cuda."""
    return os.environ.get("FLEXDKV_TEST_DEVICE", "cpu")
