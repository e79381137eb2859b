"""The last release, from which every change must be able to upgrade."""

import subprocess

from tests.lab.kube import ROOT

COMMIT = "f5dfe47"
IMAGE = "crail-operator:release"


def unpack(directory):
    """Writes the release's source tree into `directory`."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        cause = archive.stderr.decode().strip()
        raise LookupError(f"cannot read the release, {COMMIT} ({cause}): git fetch --unshallow")
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
