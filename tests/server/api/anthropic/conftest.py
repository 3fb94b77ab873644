import pytest

from tests.support.scripted import scripted


@pytest.fixture(scope="package")
def thinker(tmp_path_factory):
    """A scripted model whose template has tools, reasoning and a switch for it."""
    with scripted(tmp_path_factory.mktemp("thinker"), "thinks", drain_seconds=0) as server:
        yield server
