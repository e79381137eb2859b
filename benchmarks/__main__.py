"""Runs every benchmark, or those that are named: python -m benchmarks [NAME...]"""

import subprocess
import sys

NAMES = (
    "store",
    "tls",
    "aio",
    "training",
    "growth",
    "failover",
    "splits",
    "backing",
    "writeback",
    "eviction",
    "hdf5",
    "rdma",
    "placement",
    "workloads",
    "mount",
)

chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"there is no benchmark {', '.join(sorted(unknown))}; there are {', '.join(NAMES)}")
failed = []
for name in chosen:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"could not finish: {', '.join(failed)}" if failed else 0)
