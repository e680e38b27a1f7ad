"""`python -m tests.chaos`: a long schedule of faults, and its figures."""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from tests.chaos.faults import FAULTS
from tests.chaos.run import run


def tell(timing):
    seconds = f"shown in {timing.shown:4.1f} s, recovered in {timing.recovered:4.1f} s"
    missed = f", HIDDEN at {timing.missed} looks" if timing.missed else ""
    print(f"{time.strftime('%X')} {timing.fault:<48} {seconds}{missed}", flush=True)


def spread(seconds):
    return f"{statistics.median(seconds):.1f} / {max(seconds):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    folder, began = Path(tempfile.mkdtemp(prefix="adpipe-chaos-")), time.monotonic()
    print(f"Seed {options.seed}. After a failure, the logs stay in {folder}.", flush=True)
    outcome = run(folder, options.faults, options.seed, tell)
    shutil.rmtree(folder)
    print("\n| Fault | Times | Shown in (median / most, s) | Recovered in (median / most, s) |")
    print("|---|---|---|---|")
    for name in FAULTS:
        if timings := [timing for timing in outcome.timings if timing.fault == name]:
            _, shown, recovered = zip(*timings, strict=True)
            print(f"| {name} | {len(timings)} | {spread(shown)} | {spread(recovered)} |")
    print(
        f"\n{options.faults} faults in {(time.monotonic() - began) / 60:.1f} minutes. "
        f"All {outcome.changes:,} changes arrived in order, with "
        f"{outcome.messages - outcome.changes:,} repeats, and their replay equals the source."
    )


main()
