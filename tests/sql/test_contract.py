import pytest

from adpipe.testing.servers import MySQL
from adpipe.testing.sink_contract import SinkContract, Target
from tests.sql.databases import DIALECTS, empty_store


@pytest.fixture(scope="module")
def second_mysql():
    """The copy's server crashes while the source's takes writes."""
    with MySQL(options=["--skip-log-bin"], gtid=False) as server:
        yield server


class TestSql(SinkContract):
    @pytest.fixture(params=DIALECTS)
    def target(self, request):
        server = request.getfixturevalue("second_mysql") if request.param == "mysql" else None
        with empty_store(request, request.param, server) as store:

            def rows(topic):
                tables = store.inspect("get_table_names")
                if "adpipe_tables" not in tables:
                    return []
                named = store.query("SELECT name FROM adpipe_tables WHERE topic = :t", t=topic)
                names = [store.quote(row["name"]) for row in named if row["name"] in tables]
                return [row for name in names for row in store.query(f"SELECT * FROM {name}")]

            yield Target({"type": "sql", "url": store.url}, rows=rows, outage=store.outage)
