import pytest

from tests.support.postgres import Cluster
from tests.support.rig import Rig


@pytest.fixture(scope="session")
def cluster():
    """Shared, so a test that stops or reconfigures Postgres makes a Cluster of its own."""
    with Cluster() as running:
        yield running


@pytest.fixture
async def rig(cluster, tmp_path):
    async with Rig(cluster, tmp_path) as ready:
        yield ready
