from tests.chaos.faults import FAULTS
from tests.chaos.report import report
from tests.chaos.run import Outcome, Timing


def test_the_report_gives_each_faults_median_and_worst_and_the_repeats():
    name = next(iter(FAULTS))
    timings = [Timing(name, shown, 2 * shown, missed=0) for shown in (0.1, 0.9, 0.2)]

    *_, row, _, summary = report(Outcome(timings, changes=1000, messages=1007)).splitlines()

    assert row == f"| {name} | 3 | 0.2 / 0.9 | 0.4 / 1.8 |"
    assert "3 faults, all 1,000 changes arrived in order, with 7 repeats" in summary
