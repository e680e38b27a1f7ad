import pytest

from tests.search.engines import Meilisearch, OpenSearch

ENGINES = {"opensearch": OpenSearch, "meilisearch": Meilisearch}


@pytest.fixture(params=ENGINES)
def engine(request):
    engine = ENGINES[request.param](request.getfixturevalue(request.param))
    yield engine
    engine.http.close()
