import pytest

from tests.support.web import chromium, serving


@pytest.fixture
async def web(rig):
    async with serving(rig) as running:
        yield running


@pytest.fixture
async def browser():
    async with chromium() as launched:
        yield launched
