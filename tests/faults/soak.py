"""The long fault run: python -m tests.faults.soak [--faults N] [--seed N] [--namenodes N...]"""

import argparse
import concurrent.futures
import itertools
import sys
import time
import traceback
from collections import Counter

from tests.faults import network
from tests.faults.failover import FailoverStorm
from tests.faults.storm import POWER_CUTS, Report, Storm

# With these, leases lapse and copies are made again in the middle of takeovers.
HASTY = {"lease_time": 1, "dead_time": 1.5, "scrub_time": 5, "block_size": "64Ki"}


def run(seed, namenodes, faults):
    """Clusters with standbys have the default settings, apart from every third seed's."""
    if namenodes == 1:
        storm = Storm(seed, **POWER_CUTS)
    else:
        storm = FailoverStorm(seed, namenodes, **({} if seed % 3 else HASTY))
    try:
        report = storm.run(faults)
    except Exception:
        report = Report(Counter(), Counter(), [traceback.format_exc()])
    heading = f"seed {seed}, {namenodes} NameNodes: {report.faults.total()} faults"
    print(heading, *report.violations[:20], sep="\n", flush=True)
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=1, help="the first cluster's")
    parser.add_argument(
        "--namenodes", type=int, nargs="+", choices=(1, 2, 3), default=[1, 2, 3, 3, 2]
    )
    parser.add_argument("--per-cluster", type=int, default=100, help="faults")
    parser.add_argument("--jobs", type=int, default=5, help="clusters that run side by side")
    options = parser.parse_args()
    if max(options.namenodes) > 1 and not (POWER_CUTS and network.AVAILABLE):
        parser.error("standbys need root, loop devices and iproute2; or give --namenodes 1")
    each = options.per_cluster
    counts = [min(each, left) for left in range(options.faults, 0, -each)]
    seeds, sizes = itertools.count(options.seed), itertools.cycle(options.namenodes)
    began, faults, outcomes, violations = time.monotonic(), Counter(), Counter(), []
    with concurrent.futures.ProcessPoolExecutor(options.jobs) as processes:
        for report in processes.map(run, seeds, sizes, counts):
            faults += report.faults
            outcomes += report.outcomes
            violations += report.violations
    print(f"{faults.total()} faults in {time.monotonic() - began:.0f} s: {dict(faults)}")
    print(f"{outcomes.total()} calls: {dict(outcomes)}")
    print(f"{len(violations)} violations")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
