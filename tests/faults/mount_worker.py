"""A job that knows nothing of Crail, and works on the other workers' files through a mount.

python -m tests.faults.mount_worker NAME SEED LINK PAUSE LOG

LINK leads to the mount. It is replaced when the mount's process is.
"""

import contextlib
import errno
import os
import sys

from tests.faults import contents
from tests.faults.bucket_worker import KEYS as BACKED_KEYS
from tests.faults.worker import KEYS, Worker, work

_DEAD_MOUNT = (errno.ENOTCONN, errno.ECONNABORTED)


class MountWorker(Worker):
    keys = (*KEYS, *BACKED_KEYS)

    def __init__(self, name, seed, link, log):
        super().__init__(name, seed, None, log)
        self.link, self.root = link, None

    def step(self):
        if self.root is None:
            self.find_mount()
        else:
            steps = [self.overwrite, self.replace, self.get, self.get, self.read_late] * 2
            self.dice.choice([*steps, self.remove])()

    def find_mount(self):
        """Paths start from a descriptor, so that a dead mount never looks like a missing file."""
        with contextlib.suppress(OSError):
            self.root = os.open(self.link, os.O_PATH)
            if os.fstat(self.root).st_dev == os.lstat(self.link).st_dev:
                self.leave_mount()

    def leave_mount(self):
        self.close_late(self.keys)
        os.close(self.root)
        self.root = None

    def call(self, kind, path, action, **facts):
        self.is_cut_off = False
        succeeded = self.root is not None and super().call(kind, path, action, **facts)
        if self.is_cut_off:
            self.leave_mount()
        return succeeded

    def outcome_of(self, error):
        self.is_cut_off = error.errno in _DEAD_MOUNT
        return "unmounted" if self.is_cut_off else super().outcome_of(error)

    def local(self, path):
        return f"/proc/self/fd/{self.root}{path}"

    def store(self, path, data):
        """It writes the second half first, so that a part which shows too early is noticed."""
        with open(self.local(path), "wb", buffering=0) as file:
            middle = len(data) // 2
            for start, end in (middle, len(data)), (0, middle):
                assert os.pwrite(file.fileno(), data[start:end], start) == end - start
            if self.dice.random() < 0.3:
                os.fsync(file)

    def overwrite(self):
        label, data = self.new_content(path := self.dice.choice(self.keys))
        # Within one mount, those who have the file open would rightly see the change.
        self.close_late([path])
        self.call("write", path, lambda: self.store(path, data), label=label)

    def replace(self):
        def write():
            self.store(temporary, data)
            os.replace(self.local(temporary), self.local(path))

        label, data = self.new_content(path := self.dice.choice(self.keys))
        temporary = self.temporary_name(path)
        self.call("write", path, write, label=label)

    def remove(self):
        def unlink():
            # Only `open` is sure to ask the store. For a moment, others may go by an old answer.
            os.close(os.open(self.local(path), os.O_RDONLY))
            os.unlink(self.local(path))

        self.call("write", path := self.dice.choice(self.keys), unlink, label=None)

    def get(self):
        def read():
            with open(self.local(path), "rb") as file:
                return {"label": contents.label_of(file.read())}

        self.call("read", path := self.dice.choice(self.keys), read)

    def read_late(self):
        """An open file keeps its version, whatever other clients have done to its name since."""

        def open_one():
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(open(self.local(path), "rb", buffering=0))
                label = contents.label_of(file.read())
                stack.pop_all()
            self.late.append((file, path, label))
            return {"label": label}

        def read_again():
            with file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                file.seek(0)
                return {"right": contents.label_of(file.read()) == label}

        self.call("read", path := self.dice.choice(self.keys), open_one)
        if len(self.late) > 3:
            file, path, label = self.late.pop(0)
            # What is not resident is lost to an open file once its object has been overwritten.
            kind = "late read" if path in BACKED_KEYS else "held read"
            self.call(kind, path, read_again, label=label)

    def close_late(self, paths):
        for entry in [each for each in self.late if each[1] in paths]:
            self.late.remove(entry)
            with contextlib.suppress(OSError):
                entry[0].close()


def main(name, seed, link, pause, log_path):
    with open(log_path, "ab", buffering=0) as log:
        work(MountWorker(name, f"{seed}/{name}", link, log).step, float(pause))


if __name__ == "__main__":
    main(*sys.argv[1:])
