"""The long fault run: python -m tests.faults.soak [--faults N] [--seed N]"""

import argparse
import sys
import time
from collections import Counter

from tests.faults.storm import POWER_CUTS, Storm

FAULTS_PER_CLUSTER = 250


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    began, faults, outcomes, violations = time.monotonic(), Counter(), Counter(), []
    for seed, done in enumerate(range(0, options.faults, FAULTS_PER_CLUSTER), options.seed):
        report = Storm(seed, **POWER_CUTS).run(min(FAULTS_PER_CLUSTER, options.faults - done))
        print(f"seed {seed}: {report.faults.total()} faults", *report.violations[:20], sep="\n")
        faults += report.faults
        outcomes += report.outcomes
        violations += report.violations
    print(f"{faults.total()} faults in {time.monotonic() - began:.0f} s: {dict(faults)}")
    print(f"{outcomes.total()} calls: {dict(outcomes)}")
    print(f"{len(violations)} violations")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
