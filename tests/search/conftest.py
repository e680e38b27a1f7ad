import pytest

from adpipe.testing.sink_driver import Changes
from tests.search.engines import Meilisearch, OpenSearch
from tests.search.shop import Shop

ENGINES = {"opensearch": OpenSearch, "meilisearch": Meilisearch}


@pytest.fixture(params=ENGINES)
def engine(request):
    engine = ENGINES[request.param](request.getfixturevalue(request.param))
    yield engine
    engine.http.close()


@pytest.fixture
def shop(mysql, name):
    return Shop(mysql, name)


@pytest.fixture
def changes(name):
    return Changes(name)
