"""`each_server` is every kind of server in turn; `each_mysql` leaves MariaDB out."""

import pytest

from adpipe.testing import servers

OTHER_VERSIONS = [
    pytest.param(fixture, marks=pytest.mark.versions) for fixture in ("mysql_8_0", "mysql_9_6")
]


@pytest.fixture(scope="session")
def mysql_8_0():
    with servers.MySQL("8.0") as server:
        yield server


@pytest.fixture(scope="session")
def mysql_9_6():
    with servers.MySQL("9.6") as server:
        yield server


@pytest.fixture(params=["mysql", "mariadb", *OTHER_VERSIONS])
def each_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["mysql", *OTHER_VERSIONS])
def each_mysql(request):
    return request.getfixturevalue(request.param)
