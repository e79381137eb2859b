"""`crail mount` itself: its options, its errors, its end, and who may run it."""

import contextlib
import ctypes
import errno
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.programs import require_package
from tests.manual import examples
from tests.mount.mounts import Mounted, fails_with

NOBODY = 65534


def as_user(id):
    """It keeps only the right to read, since Python may lie in root's home."""
    right = "+dac_read_search"
    ids = f"--reuid={id}", f"--regid={id}", "--clear-groups"
    return "setpriv", *ids, f"--inh-caps={right}", f"--ambient-caps={right}"


def shell(user, directory, script):
    command = [*as_user(user), "sh", "-ec", f'cd "$0"; {script}', directory]
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


@pytest.fixture
def device_for_all(tmp_path):
    """As udev leaves /dev/fuse. A machine without udev gets that in the tests' namespace alone."""
    with contextlib.ExitStack() as stack:
        if not os.stat("/dev/fuse").st_mode & stat.S_IWOTH:
            subprocess.run(["mount", "-t", "tmpfs", "none", tmp_path], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", tmp_path])
            subprocess.run(["mknod", "-m666", tmp_path / "fuse", "c", "10", "229"], check=True)
            subprocess.run(["mount", "--bind", tmp_path / "fuse", "/dev/fuse"], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", "/dev/fuse"])
        yield


def test_a_mistake_is_one_line_that_names_the_cause(store, place, tmp_path):
    place.fs.put(f"{place.top}/f", b"")
    for arguments, cause in [
        (("--path=/missing", tmp_path), "/missing: no such directory in the store"),
        ((f"--path={place.top}/f", tmp_path), "only a directory can be mounted"),
        ((f"--path={place.top} ", tmp_path), f"is the space in '{place.top[1:]} ' meant?"),
        (("--path=S3://bucket", tmp_path), "is not in the store"),
        ((tmp_path / "missing",), "no such directory; make it first"),
        ((place.here.parent,), "mounted there already"),
        (("/dev/fd/0",), "not an inherited descriptor of /dev/fuse"),
    ]:
        result = store.cli("mount", *arguments, stdin=subprocess.DEVNULL)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
        assert cause in result.stderr


def test_a_missing_library_names_its_remedy(store, tmp_path):
    command = [sys.executable, "-m", "crail", "mount", tmp_path]
    environment = os.environ | store.environment | {"FUSE_LIBRARY_NAME": "absent"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert "install your system's package fuse3" in result.stderr


def test_a_read_only_mount_of_a_directory_ends_when_it_is_unmounted(store, place):
    place.fs.put(f"{place.top}/f", b"x")
    with Mounted(store, "--read-only", "--path", f"{place.top}/") as mount:
        assert (mount / "f").read_bytes() == b"x"
        with fails_with(errno.EROFS):
            (mount / "f").unlink()
        subprocess.run(["umount", mount.path], check=True)
        assert mount.process.wait(60) == 0


def test_it_runs_without_root_and_a_signal_unmounts_it(store, place, device_for_all):
    (path := Path(f"{store.directory} with a space")).mkdir()
    os.chown(path, NOBODY, NOBODY)
    with Mounted(store, "--path", place.top, path=path, launcher=as_user(NOBODY)) as mount:
        assert shell(NOBODY, path, "echo mine > f; stat -c %u f").stdout == f"{NOBODY}\n"
        assert shell(1000, path, "cat f").returncode
        assert mount.kill(signal.SIGTERM) == 0
        assert os.listdir(path) == []
    assert place.fs.get(f"{place.top}/f") == b"mine\n"


def test_without_root_it_says_what_is_missing(store, device_for_all):
    crail = [sys.executable, "-m", "crail", "mount", "/usr"]
    for launcher, cause in [((), "that you may write to"), (("env", "PATH="), "needs fusermount3")]:
        command, environment = [*as_user(NOBODY), *launcher, *crail], os.environ | store.environment
        assert (
            cause in subprocess.run(command, env=environment, capture_output=True).stderr.decode()
        )


@contextlib.contextmanager
def mounted_by_a_parent(store, top):
    """As the CSI driver does it."""
    (path := Path(f"{store.directory}-shared")).mkdir()
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id={NOBODY},group_id={NOBODY},allow_other"
    assert not ctypes.CDLL(None).mount(b"crail", bytes(path), b"fuse.crail", 0, options.encode())
    crail = [sys.executable, "-m", "crail", "mount", f"--path={top}", f"/dev/fd/{device}"]
    with subprocess.Popen(
        [*as_user(NOBODY), "--pdeathsig=KILL", *crail],
        env=os.environ | store.environment,
        pass_fds=[device],
        stdout=subprocess.PIPE,
    ) as daemon:
        os.close(device)
        try:
            assert daemon.stdout.readline().startswith(b"Mounted")
            yield path
        finally:
            daemon.kill()
            subprocess.run(["umount", "--lazy", "--no-canonicalize", path], check=True)
            path.rmdir()


def test_a_descriptor_that_a_parent_has_mounted_serves_several_users(store, place):
    require_package("git", "git")
    commit = "git add .; git -c user.name=a -c user.email=a@b commit -qm x; git status --short"
    with mounted_by_a_parent(store, place.top) as path:
        for user, script in (1000, "git init -q; echo 1 > f"), (2000, "echo 2 >> f"):
            result = shell(user, path, f"{script}; {commit}; stat -c %u:%g f")
            assert result.stdout == f"{user}:{user}\n", result.stderr
        assert "Permission denied" in shell(1000, path, "chmod 444 f; echo 3 >> f").stderr
        assert "Permission denied" in shell(2000, path, "mkdir -m555 d; touch d/f").stderr
        assert "not permitted" in shell(1000, path, "chown 2000 f").stderr
        assert not shell(2000, path, "test ! -w f; test ! -x f; cp -a f g").returncode
    assert place.fs.get(f"{place.top}/g") == b"1\n2\n"


def test_the_manuals_first_example_runs(store, place, tmp_path):
    _, start, use = examples("mount.md", "sh")[:3]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    how = {"cwd": tmp_path, "env": os.environ | store.environment | {"PATH": path}, "text": True}
    (tmp_path / "project").mkdir()
    command = [
        "setpriv",
        "--pdeathsig=KILL",
        "bash",
        "-ec",
        start.replace("crail m", "exec crail m"),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **how) as mount:
        try:
            assert mount.stdout.readline().startswith("Mounted")
            assert subprocess.check_output(["bash", "-ec", use], **how) == "hello\n"
            assert mount.wait(60) == 0
        finally:
            mount.terminate()
