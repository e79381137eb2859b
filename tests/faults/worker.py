"""A client that works at random until its input closes, and logs each call before and after.

python -m tests.faults.worker NAME SEED TRANSPORT TIMEOUT PAUSE LOG

One whose name begins with "reader" changes nothing. Each byte of input is good for one step
without the pause.
"""

import errno
import itertools
import json
import os
import random
import select
import sys
import time

import crail
from tests.faults import contents

KEYS = [f"/keys/{n}" for n in range(6)]
SIZES = [100, 9000, 20_000, 70_000, 300_000]


class Worker:
    keys, top = KEYS, ""

    def __init__(self, name, seed, fs, log):
        self.name, self.dice, self.fs, self.log = name, random.Random(seed), fs, log
        self.numbers = itertools.count()
        self.late = []

    def step(self):
        steps = [self.put, self.stream, self.get, self.read_late, self.append, self.move] * 3
        self.dice.choice([*steps, self.remove, self.measure])()

    def read_step(self):
        self.dice.choice([self.get, self.get, self.measure])()

    def call(self, kind, path, action, **facts):
        """Runs `action`, which returns the facts that it learnt. False if it raised."""
        self.record(id=(id := f"{self.name}.{next(self.numbers)}"), kind=kind, path=path, **facts)
        try:
            self.record(id=id, outcome="ok", **(action() or {}))
        except OSError as error:
            self.record(id=id, outcome=self.outcome_of(error), error=str(error))
            return False
        return True

    def outcome_of(self, error):
        return errno.errorcode[error.errno]

    def record(self, **fields):
        self.log.write(json.dumps({"at": time.monotonic(), **fields}).encode() + b"\n")

    def new_content(self, path):
        label = f"{path} {self.name}.{next(self.numbers)} {self.dice.choice(SIZES)}"
        return label, contents.of(label)

    def temporary_name(self, key):
        return f"{key.rpartition('/keys/')[0]}/own/{self.name}.{next(self.numbers)}"

    def put(self):
        label, data = self.new_content(path := self.dice.choice(self.keys))
        self.call("write", path, lambda: self.fs.put(path, data) and None, label=label)

    def stream(self, path=None, mode="wb", kind="write"):
        def write():
            with self.fs.open(path, mode) as file:
                for start in range(0, len(data), 100_000):
                    file.write(bytearray(data[start : start + 100_000]))

        label, data = self.new_content(path := path or self.dice.choice(self.keys))
        return self.call(kind, path, write, label=label)

    def remove(self):
        self.call(
            "write", path := self.dice.choice(self.keys), lambda: self.fs.remove(path), label=None
        )

    def get(self):
        path = self.dice.choice(self.keys)
        self.call("read", path, lambda: {"label": contents.label_of(self.fs.get(path))})

    def measure(self):
        self.call("measure", "/log", lambda: {"size": self.fs.stat("/log").size})

    def read_late(self):
        """Reads a part of a file that was opened many calls ago."""

        def open_one():
            file = self.fs.open(path)
            label = contents.label_of(file.pread(file.size, 0))
            self.late.append((file, label))
            return {"label": label}

        def read_part():
            offset = self.dice.randrange(file.size)
            return {"right": file.pread(3000, offset) == contents.of(label)[offset:][:3000]}

        self.call("read", path := self.dice.choice(self.keys), open_one)
        if len(self.late) > 5:
            file, label = self.late.pop(0)
            with file:
                if label != contents.WRONG:
                    self.call("late read", file.name, read_part)

    def append(self):
        label = f"/log {self.name}.{next(self.numbers)} {self.dice.choice([100, 5000])}"

        def write():
            with self.fs.open("/log", "ab") as file:
                file.write(contents.of(label))

        if self.dice.random() < 0.3:
            self.call("append", "/log", write, label=label)

    def move(self):
        """Each of these fails if it is carried out twice."""
        old = f"{self.top}/own/{self.name}.{next(self.numbers)}"
        new = f"{old}.moved"
        created = self.stream(old, "xb", "once")
        if created and self.call("once", old, lambda: self.fs.rename(old, new)):
            self.call("once", new, lambda: self.fs.remove(new))


def main(name, seed, transport, timeout, pause, log_path, worker_class=Worker):
    with open(log_path, "ab", buffering=0) as log:
        fs = crail.Client(transport=transport, timeout=float(timeout))
        worker = worker_class(name, f"{seed}/{name}", fs, log)
        step = worker.read_step if name.startswith("reader") else worker.step
        work(step, float(pause))


def work(step, pause):
    while not select.select([0], [], [], pause)[0] or os.read(0, 1):
        step()


if __name__ == "__main__":
    main(*sys.argv[1:])
