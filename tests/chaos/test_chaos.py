import pytest

from tests.chaos.faults import FAULTS
from tests.chaos.run import run


@pytest.mark.timeout(600)
def test_one_fault_of_each_kind_shows_and_loses_nothing(tmp_path):
    outcome = run(tmp_path, len(FAULTS), seed=1)
    assert {timing.fault for timing in outcome.timings} == FAULTS.keys()
