import pytest
from hypothesis import HealthCheck, settings

from tests.support import tiny
from tests.support.engines import running
from tests.support.real import SMOLLM
from tests.support.servers import serving

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder that no test may change."""
    return tiny.write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny_runtime(tiny_llama):
    """For tests that host it themselves, one at a time, and leave it idle."""
    with running(tiny_llama) as runtime:
        yield runtime


@pytest.fixture(scope="session")
def smollm():
    with serving(SMOLLM, max_model_len=2048, kv_cache_tokens=8192) as server:
        yield server


@pytest.fixture(scope="session")
def server(tiny_llama):
    """Quick, for tests that need no sense from the model."""
    with serving(tiny_llama) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_seer(tmp_path_factory):
    """The folder of a model that sees, which no test may change."""
    return tiny.write_model(tmp_path_factory.mktemp("models") / "seer", "idefics3")


@pytest.fixture(scope="session")
def seer(tiny_seer):
    with serving(tiny_seer, backend="numpy") as server:
        yield server
