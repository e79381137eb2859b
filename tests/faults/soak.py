"""The long fault run: python -m tests.faults.soak [--faults N] [--seed N] [--namenodes N...]

Pairs and triples have the default settings, a mount, and a bucket with write-back and eviction.
"""

import argparse
import compileall
import concurrent.futures
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.faults import network
from tests.faults.backed import BackedStorm
from tests.faults.storm import POWER_CUTS, ROOT, Report, Storm

# With these, leases lapse and copies are made again in the middle of takeovers.
HASTY = {"lease_time": 1, "dead_time": 1.5, "scrub_time": 5, "block_size": "64Ki"}


interrupted = threading.Event()


def interrupt(*_):
    """A storm that is cut short must still unmount its disks, so only the first signal raises."""
    if not interrupted.is_set():
        interrupted.set()
        raise KeyboardInterrupt


def run(seed, namenodes, faults, is_hasty=False):
    if interrupted.is_set():
        raise KeyboardInterrupt
    if namenodes == 1:
        storm = Storm(seed, **POWER_CUTS)
    else:
        storm = BackedStorm(seed, namenodes, **(HASTY if is_hasty else {}))
    storm.evidence = Path(tempfile.gettempdir(), f"crail-soak-{os.getpid()}-seed-{seed}")
    try:
        report = storm.run(faults)
    except Exception:
        report = Report(Counter(), Counter(), [traceback.format_exc()])
    heading = f"seed {seed}, {namenodes} NameNodes: {report.faults.total()} faults"
    if report.violations:
        heading += f"; the logs and histories are in {storm.evidence}"
    else:
        shutil.rmtree(storm.evidence)
    print(heading, *report.violations[:20], sep="\n", flush=True)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1, help="the first cluster's")
    parser.add_argument("--namenodes", type=int, nargs="+", choices=(1, 2, 3), default=[2, 3])
    parser.add_argument("--per-cluster", type=int, default=156, help="faults")
    parser.add_argument("--jobs", type=int, default=8, help="clusters that run side by side")
    parser.add_argument("--hasty", action="store_true", help="short leases and small blocks")
    options = parser.parse_args()
    if max(options.namenodes) > 1 and not (POWER_CUTS and network.AVAILABLE):
        parser.error("standbys need root, loop devices and iproute2; or give --namenodes 1")
    # With PYTHONDONTWRITEBYTECODE, each process would compile what it imports.
    compileall.compile_dir(ROOT / "runtime", quiet=2)
    each = options.per_cluster
    counts = [min(each, left) for left in range(options.faults, 0, -each)]
    seeds, sizes = itertools.count(options.seed), itertools.cycle(options.namenodes)
    began, faults, outcomes, violations = time.monotonic(), Counter(), Counter(), []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, interrupt)
    with concurrent.futures.ProcessPoolExecutor(options.jobs) as processes:
        for report in processes.map(run, seeds, sizes, counts, itertools.repeat(options.hasty)):
            faults += report.faults
            outcomes += report.outcomes
            violations += report.violations
    print(f"{faults.total()} faults in {time.monotonic() - began:.0f} s: {dict(faults)}")
    print(f"{outcomes.total()} calls: {dict(outcomes)}")
    print(f"{len(violations)} violations")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
