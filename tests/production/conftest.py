import pytest

from tests.support.postgres import Cluster
from tests.support.rig import Rig


@pytest.fixture(scope="package")
def spare_cluster():
    with Cluster() as running:
        yield running


@pytest.fixture
async def own_rig(spare_cluster, tmp_path):
    """On a Postgres that the test may stop, restore and reconfigure."""
    async with Rig(spare_cluster.start(), tmp_path) as ready:
        yield ready
