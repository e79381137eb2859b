"""Programs that tests need. One that the machine lacks is installed, by conda-forge or apt."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

from tests.lab.rigs import unavailable


def installed(name, package):
    """Returns the path of a program from exactly this package, which is kept in the cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crail-tests"
    prefix = cache / package.replace("=", "-")
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tiers run side by side.
        if not (prefix / "bin" / name).exists():
            if not shutil.which("micromamba"):
                unavailable(f"{name} is installed with micromamba: put that on PATH")
            channel = "--override-channels", "--channel=conda-forge"
            subprocess.run(
                ["micromamba", "create", "-qy", "-p", prefix, *channel, package], check=True
            )
    return prefix / "bin" / name


def path_with(*names):
    """Returns a PATH that has these programs, each of which has its package's name."""
    missing = [str(installed(name, name).parent) for name in names if not shutil.which(name)]
    return os.pathsep.join([os.environ["PATH"], *missing])


def require_package(program, package):
    if shutil.which(program):
        return
    if os.geteuid() or not shutil.which("apt-get"):
        unavailable(f"these tests need {program}: install the package {package}")
    for command in ["update"], ["install", "--no-install-recommends", package]:
        # Another tier may be installing something too.
        waits = "-o", "DPkg::Lock::Timeout=120"
        subprocess.run(["apt-get", "-qqy", *waits, *command], check=True)
