"""A worker in a backed directory. It takes the arguments of `tests.faults.worker`."""

import sys
import time

from tests.faults import contents
from tests.faults.worker import SIZES, Worker, main

BACKED = "/backed"
KEYS = [f"{BACKED}/keys/{n}" for n in range(4)]
# The labels of objects that nobody changes. The large one is larger than the store.
LARGE = f"{BACKED}/cold/large first {96 << 20}"
COLD = [LARGE, *(f"{BACKED}/cold/{n} first {size}" for n, size in enumerate(SIZES * 2))]


class BucketWorker(Worker):
    keys, top = KEYS, BACKED

    def step(self):
        writes = [self.put, self.stream, self.replace, self.remove, self.move]
        reads = [self.get, self.read_late, self.read_cold] * 2
        self.dice.choice([*writes, *reads, self.persist, self.persist, self.free, self.free])()

    def replace(self):
        def write():
            self.fs.put(temporary, data)
            self.fs.rename(temporary, path, replace=True)

        label, data = self.new_content(path := self.dice.choice(KEYS))
        temporary = self.temporary_name(path)
        self.call("write", path, write, label=label)

    def read_cold(self):
        def read():
            with self.fs.open(path) as file:
                offset = self.dice.randrange(file.size)
                return {"right": file.pread(50_000, offset) == contents.part(label, offset, 50_000)}

        label = self.dice.choice([LARGE, self.dice.choice(COLD)])
        self.call("cold read", path := contents.path_of(label), read)

    def persist(self):
        """The check looks up what the bucket held when this returned."""

        def persist():
            self.fs.persist(path)
            return {"wall_time": time.time()}

        self.call("persist", path := self.dice.choice([*KEYS, f"{BACKED}/keys"]), persist)

    def free(self):
        """Eviction would hardly ever choose files that are used so often."""
        path = self.dice.choice([f"{BACKED}/keys", contents.path_of(self.dice.choice(COLD[1:]))])
        self.call("free", path, lambda: self.fs.free(path) and None)


if __name__ == "__main__":
    main(*sys.argv[1:], worker_class=BucketWorker)
