from contextlib import ExitStack

import pytest

from adpipe.testing.source_driver import SourceDriver


@pytest.fixture
def db(mongodb, name):
    with mongodb.connect(tz_aware=True, datetime_conversion="DATETIME_AUTO") as client:
        yield client[name]
        client.drop_database(name)


@pytest.fixture
def follow(request, name, tmp_path):
    """Makes a driver for the test's own database, with any further settings."""

    def make(**settings):
        url = settings.pop("url", None) or request.getfixturevalue("mongodb").url
        config = {"type": "mongo", "url": url, "tables": [f"{name}.*"], **settings}
        return drivers.enter_context(SourceDriver(config, tmp_path))

    with ExitStack() as drivers:
        yield make
