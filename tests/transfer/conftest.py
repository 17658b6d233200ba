import pytest

from tests.support.agents import ALL_LINKS, agent_pair, marked


@pytest.fixture(params=list(map(marked, ALL_LINKS)))
def link(request):
    return request.param


@pytest.fixture
def agents(link):
    with agent_pair(link) as pair:
        yield pair


@pytest.fixture
def local_agents():
    with agent_pair("shm") as pair:
        yield pair
