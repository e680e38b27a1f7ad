from contextlib import ExitStack

import pytest

from adpipe.testing.source_driver import SourceDriver


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def follow(root, tmp_path):
    """Makes a driver for the folder `root`, with any further settings."""
    with ExitStack() as drivers:
        yield lambda **settings: drivers.enter_context(
            SourceDriver({"type": "files", "path": "root", "settle": "50ms", **settings}, tmp_path)
        )
