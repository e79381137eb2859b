"""Random operations, on the mount and on a local directory. Both must give the same results."""

import errno
import mmap
import os
import random
import stat

import pytest

NAMES = ["a", "b", "é", "d", "d/a", "d/b", "d/e", "d/e/a", "b/a"]
OPEN_FLAGS = [
    os.O_RDONLY,
    os.O_RDWR,
    os.O_WRONLY,
    os.O_RDWR | os.O_CREAT,
    os.O_RDWR | os.O_CREAT | os.O_EXCL,
    os.O_RDWR | os.O_CREAT | os.O_APPEND,
    os.O_WRONLY | os.O_CREAT | os.O_APPEND,
    os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    os.O_RDWR | os.O_TRUNC,
]
# Around a page, the largest small value, and a block.
SIZES = [0, 1, 100, 4096, 5000, 16383, 16384, 16385, 65536, 70_000, 200_000]


def described(status):
    is_dir = stat.S_ISDIR(status.st_mode)
    return status.st_mode, 0 if is_dir else status.st_size, bool(status.st_nlink)


class Side:
    """One directory, and the files that are open in it."""

    def __init__(self, top):
        self.top, self.files = top, {}

    def open(self, slot, name, flags):
        self.close(slot)
        self.files[slot] = os.open(self.top / name, flags | os.O_NOFOLLOW, 0o664)
        if stat.S_ISDIR(os.fstat(self.files[slot]).st_mode):
            self.close(slot)

    def close(self, slot):
        if slot in self.files:
            os.close(self.files.pop(slot))

    def write(self, file, data):
        return os.write(file, data)

    def pwrite(self, file, data, offset):
        return os.pwrite(file, data, offset)

    def pread(self, file, size, offset):
        # Otherwise the kernel would answer from its own pages.
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        return os.pread(file, size, offset)

    def through_mapping(self, file, data, offset):
        if size := os.fstat(file).st_size:
            with mmap.mmap(file, size) as mapped:
                old = mapped[offset % size :][: len(data)]
                mapped[offset % size : offset % size + len(old)] = data[: len(old)]
                return old
        return None

    def ftruncate(self, file, size):
        os.ftruncate(file, size)

    def fsync(self, file):
        os.fsync(file)

    def close_a_duplicate(self, file):
        os.close(os.dup(file))

    def fstat(self, file):
        return described(os.fstat(file))

    def fchmod(self, file, mode):
        os.fchmod(file, mode)

    def lstat(self, name):
        return described(os.lstat(self.top / name))

    def truncate(self, name, size):
        os.truncate(self.top / name, size)

    def rename(self, old, new):
        os.rename(self.top / old, self.top / new)

    def unlink(self, name):
        os.unlink(self.top / name)

    def mkdir(self, name):
        os.mkdir(self.top / name, 0o750)

    def rmdir(self, name):
        os.rmdir(self.top / name)

    def symlink(self, name, target):
        os.symlink(target, self.top / name)

    def listdir(self, name):
        return sorted(os.listdir((self.top / name).parent))

    def utime(self, name, time):
        os.utime(self.top / name, ns=(time, time + 1), follow_symlinks=False)
        return os.lstat(self.top / name).st_mtime_ns

    def setxattr(self, name, key, value, flags):
        os.setxattr(self.top / name, key, value, flags)

    def removexattr(self, name, key):
        os.removexattr(self.top / name, key)

    def do(self, operation, *arguments):
        if isinstance(arguments[0], int) and operation not in ("open", "close"):
            if arguments[0] not in self.files:
                return None
            arguments = self.files[arguments[0]], *arguments[1:]
        try:
            return getattr(self, operation)(*arguments)
        except OSError as error:
            return errno.errorcode[error.errno]


def contents(top):
    found = {}
    for path in top.iterdir():
        if path.is_symlink():
            found[path.name] = os.readlink(path)
            continue
        keys = (key for key in os.listxattr(path) if key.startswith("user."))
        attributes = {key: os.getxattr(path, key) for key in keys}
        inside = contents(path) if path.is_dir() else path.read_bytes()
        found[path.name] = described(path.stat()), attributes, inside
    return found


def step(rng):
    slot, name, other = rng.randrange(4), rng.choice(NAMES), rng.choice(NAMES)
    size, offset = rng.choice(SIZES), rng.choice(SIZES) + rng.choice([0, 0, 7, 65536])
    data, key = rng.randbytes(size), rng.choice(["user.x", "user.y"])
    weighted = {
        ("open", slot, name, rng.choice(OPEN_FLAGS)): 12,
        ("close", slot): 2,
        ("write", slot, data): 6,
        ("pwrite", slot, data, offset): 6,
        ("pread", slot, size, offset): 6,
        ("through_mapping", slot, data, offset): 2,
        ("ftruncate", slot, offset): 3,
        ("fsync", slot): 3,
        ("close_a_duplicate", slot): 1,
        ("fstat", slot): 2,
        ("fchmod", slot, rng.choice([0o600, 0o644, 0o755])): 1,
        ("lstat", name): 2,
        ("truncate", name, offset): 1,
        ("rename", name, other): 6,
        ("unlink", name): 2,
        ("mkdir", rng.choice(["d", "d/e", name])): 2,
        ("rmdir", name): 2,
        ("symlink", name, other): 0.3,
        ("listdir", name): 2,
        ("utime", name, rng.randrange(1 << 60)): 1,
        ("setxattr", name, key, data[:9], rng.choice([0, os.XATTR_CREATE, os.XATTR_REPLACE])): 1,
        ("removexattr", name, key): 0.5,
    }
    return rng.choices(list(weighted), list(weighted.values()))[0]


@pytest.mark.parametrize("seed", range(int(os.environ.get("CRAIL_TEST_SEEDS", "4"))))
def test_the_mount_behaves_as_a_local_directory(place, tmp_path, seed):
    rng, mounted, local = random.Random(seed), Side(place.here), Side(tmp_path)
    try:
        for number in range(1500):
            chosen = step(rng)
            shown = [len(each) if isinstance(each, bytes) else each for each in chosen]
            print(number, *shown)
            assert mounted.do(*chosen) == local.do(*chosen), (number, shown)
            if number % 250 == 0:
                assert contents(place.here) == contents(tmp_path), number
        # What a mapping wrote last is published after `close` returns, unless it is synced.
        for slot in mounted.files:
            mounted.do("fsync", slot)
    finally:
        for side in mounted, local:
            for slot in list(side.files):
                side.close(slot)
    assert contents(place.here) == contents(tmp_path)
    assert contents(place.there) == contents(tmp_path)
