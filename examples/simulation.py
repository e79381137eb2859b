"""Heat spreads over a plate. Four ranks write each step as one version, while a reader follows.

By default it runs all five, as processes. With --rank or --follow it is one of them.

    crail local -- python examples/simulation.py
"""

import argparse
import subprocess
import sys
import time

import numpy as np

from crail import h5

RANKS, SIDE, HEAT = 4, 256, 1e6
TIMEOUT_SECONDS = 300
PEAK = np.dtype([("row", "i4"), ("column", "i4"), ("heat", "f8")])


def simulate(path, rank, steps):
    rows = slice(rank * SIDE // RANKS, (rank + 1) * SIDE // RANKS)
    with h5.File(path, "a") as f:

        def shared_transaction(name):
            return f.transaction(name, peers=RANKS, rank=rank, timeout=TIMEOUT_SECONDS)

        if "plate" not in f:
            # Every rank makes the same objects, and they merge.
            with shared_transaction("set-up"):
                f["peak"] = PEAK
                f.create_dataset("peaks", (0, RANKS), f["peak"], maxshape=(None, RANKS))
                f.create_dataset("plate", (SIDE, SIDE), "f8")[SIDE // 2, SIDE // 2] = HEAT
        plate, peaks = f["plate"], f["peaks"]
        for step in range(len(peaks), steps):
            # The neighbours' edge rows come from the version that the last step made.
            above, below = plate[rows.start - 1], plate[rows.stop % SIDE]
            band = diffuse(np.vstack([above, plate[rows], below]))
            row, column = np.unravel_index(band.argmax(), band.shape)
            with shared_transaction(f"step-{step}"):
                plate[rows] = band
                peaks.resize(step + 1, axis=0)
                peaks[step, rank] = rows.start + row, column, band.max()
        f.snapshot(f"after-{len(peaks)}")


def diffuse(rows):
    inner = rows[1:-1]
    around = rows[:-2] + rows[2:] + np.roll(inner, 1, axis=1) + np.roll(inner, -1, axis=1)
    return (inner + around) / 5


def follow(path, steps):
    """Checks that heat is conserved, which it would not be if a version lacked a rank's rows."""
    deadline, seen, shown = time.monotonic() + TIMEOUT_SECONDS, 0, 0
    with h5.File(path, "a") as f:
        while shown < steps:
            f.refresh()
            if (step := len(f.get("peaks", ()))) > seen:
                total, hottest = f["plate"][...].sum(), f["peaks"][-1]["heat"].max()
                if not np.isclose(total, HEAT):
                    raise SystemExit(f"version {f.version} holds {total} of {HEAT}")
                if step >= min(shown + steps / 5, steps):
                    print(f"  version {f.version:4}: step {step:4}, hottest point {hottest:9.1f}")
                    shown = step
                deadline, seen = time.monotonic() + TIMEOUT_SECONDS, step
            elif time.monotonic() > deadline:
                raise SystemExit(f"no step for {TIMEOUT_SECONDS} s")
            time.sleep(0.01)
    print(f"Followed {seen} steps: every version that was read was whole")


def run_all(path, steps):
    print(f"{RANKS} ranks write {path}, one shared transaction for each step", flush=True)
    h5.File(path, "w").close()
    command = [sys.executable, __file__, f"--path={path}", f"--steps={steps}"]
    ranks = [subprocess.Popen([*command, f"--rank={rank}"]) for rank in range(RANKS)]
    try:
        follow(path, steps)
        if any(rank.wait() for rank in ranks):
            raise SystemExit("a rank failed")
    finally:
        for rank in ranks:
            rank.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--path", default="/simulation/plate.h5")
    parser.add_argument("--steps", type=int, default=50)
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--rank", type=int, choices=range(RANKS))
    role.add_argument("--follow", action="store_true")
    arguments = parser.parse_args()
    if arguments.follow:
        follow(arguments.path, arguments.steps)
    elif arguments.rank is not None:
        simulate(arguments.path, arguments.rank, arguments.steps)
    else:
        run_all(arguments.path, arguments.steps)


if __name__ == "__main__":
    main()
