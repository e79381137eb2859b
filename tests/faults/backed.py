"""The failover storm, with a bucket behind the store and a job on a mount.

The store is full of a bucket's data from the start, so every write needs an eviction. The faults
of the backing servers, the bucket and the mount run beside those of the NameNodes, and so land in
the middle of takeovers.
"""

import contextlib
import itertools
import random
import signal
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from crail.cli.failures import ExitCode
from tests.cluster import flags
from tests.faults import bucket_history, bucket_worker, contents, mount_worker, worker
from tests.faults.bucket_history import Version
from tests.faults.bucket_worker import BACKED, COLD, LARGE
from tests.faults.failover import FailoverStorm, hurry
from tests.faults.proxy import Proxy
from tests.lab.minio import Minio
from tests.lab.programs import require_package
from tests.waiting import until

BUCKET = "storm"
BACKERS = ("backing0", "backing1")
CACHER, MOUNT = "cacher", "mount"
# It goes to the bucket in two parts.
BIG_FILE, BIG_SIZE = f"{BACKED}/big", (8 << 20) + 5000


class BackedStorm(FailoverStorm):
    clients = (*FailoverStorm.clients, CACHER)
    others = (*BACKERS, MOUNT)
    keys = (*FailoverStorm.keys, *bucket_worker.KEYS, BIG_FILE)

    def __init__(self, seed, namenodes, **options):
        super().__init__(seed, namenodes, **options)
        require_package("fusermount3", "fuse3")
        self.side_faults = [
            *(self.kill_backing, self.stop_backing, self.kill_uploader),
            *(self.break_bucket_connections, self.change_bucket_in_outage),
            *(self.kill_mount, self.stop_mount),
        ]
        self.faults += self.side_faults
        self.under_way = {}
        # For each file that is in conflict, the labels that the bucket and the store must keep.
        self.conflicts = {}

    def capacity_for(self, faults):
        return f"{min(20 + faults // 20, 30)}Mi"

    # Setting up.

    def prepare(self, stack):
        self.minio = stack.enter_context(contextlib.closing(Minio()))
        self.s3 = self.minio.client
        self.s3.create_bucket(Bucket=BUCKET)
        self.s3.put_bucket_versioning(Bucket=BUCKET, VersioningConfiguration={"Status": "Enabled"})
        for label in COLD:
            self.put_object(label)
        gateway = self.network.gateway(BACKERS[0]), 0
        self.bucket_proxy = stack.enter_context(Proxy(("127.0.0.1", self.minio.port), gateway))
        self.proxies.append(self.bucket_proxy)
        self.backers = {name: self.start_backing(name) for name in BACKERS}
        until(lambda: [each.state for each in self.admin.status().backings] == ["ready"])
        with self.cluster.connect() as fs:
            for directory in "/keys", "/own", f"{BACKED}/keys", f"{BACKED}/own":
                fs.mkdir(directory)
            with fs.open(contents.path_of(LARGE)) as file:
                while file.read(4 << 20):
                    pass
        assert self.admin.status().backings[0].evictions, "the store is not full"
        self.start_mount()
        self.side_threads = stack.enter_context(ThreadPoolExecutor(len(self.side_faults)))

    def set_up(self, stack):
        super().set_up(stack)
        log = self.cluster.directory / "job.history"
        arguments = "job", self.seed, self.cluster.directory / MOUNT, 0.25, log
        # `kill_worker` spares it, since its death would close a half-written file, as on any disk.
        self.workers.append(self.spawn([mount_worker.__name__, *map(str, arguments)]))

    def start_worker(self, place):
        if self.clients[place] != CACHER:
            return super().start_worker(place)
        with self.network.on(CACHER):
            return self.launch_worker(CACHER, pause=0.25, module=bucket_worker)

    def start_backing(self, name):
        host, port = self.bucket_proxy.address
        endpoints = dict.fromkeys(
            ("AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL"), f"http://{host}:{port}"
        )
        environment = self.minio.environment | endpoints | {"NO_PROXY": host}
        command = "backing", *flags(path=BACKED, url=f"s3://{BUCKET}", name=name, write_back=True)
        return self.fork_on(name, command, environment)

    def start_mount(self):
        """The mount lies in a namespace of its own, and so cannot outlast its process."""
        link, place = self.cluster.directory / MOUNT, self.cluster.directory / "mounted"
        place.mkdir(exist_ok=True)
        self.mount = self.fork_on(MOUNT, ["--timeout=8", "mount", str(place)], own_mounts=True)
        link.unlink(missing_ok=True)
        link.symlink_to(f"/proc/{self.mount.pid}/root{place}")

    def fork_on(self, host, command, environment=None, **options):
        cluster, log = self.cluster, self.cluster.directory / f"{host}.log"
        environment = cluster.environment | (environment or {})
        with self.network.on(host):
            return cluster.group.fork(["crail", *command], environment, log, **options).process

    def put_object(self, label):
        key = contents.path_of(label).removeprefix(f"{BACKED}/")
        self.s3.put_object(Bucket=BUCKET, Key=key, Body=contents.of(label))

    def put_file(self, path, size):
        """Returns the label once the store has acknowledged the file, and else None."""
        name = f"w{next(self.names)}"
        label = f"{path} {name} {size}"
        with (
            self.cluster.connect(timeout=60) as fs,
            (self.cluster.directory / f"{name}.history").open("wb", buffering=0) as log,
        ):

            def write():
                fs.put(path, contents.of(label))

            is_written = worker.Worker(name, 0, fs, log).call("write", path, write, label=label)
        return label if is_written else None

    # Faults. Each runs in a thread, and so has a random generator of its own.

    def strike(self, fault):
        if fault not in self.side_faults:
            super().strike(fault)
            return
        # Two faults that end the same process would both start it again.
        kind = self.kill_backing if fault == self.kill_uploader else fault
        if earlier := self.under_way.get(kind):
            earlier.result(300)
        dice = random.Random(self.dice.random())
        self.under_way[kind] = self.side_threads.submit(self.strike_aside, fault, dice)

    def strike_aside(self, fault, dice):
        time.sleep(dice.choice([0, 0.3, 1, 3]) * dice.random())
        hurry(self.workers[len(self.clients) - 1 :], 8)
        time.sleep(dice.uniform(0, 0.03))
        fault(dice)

    def end_faults(self):
        for fault in self.under_way.values():
            fault.result(300)

    def kill_backing(self, dice):
        self.restart_backing([dice.choice(BACKERS)], dice.choice([signal.SIGKILL, signal.SIGTERM]))

    def restart_backing(self, names, number):
        for name in names:
            assert self.backers[name].poll() is None, "a backing server has exited"
            self.backers[name].send_signal(number)
        for name in names:
            assert self.backers[name].wait(120) in (0, -number)
            self.backers[name] = self.start_backing(name)

    def kill_uploader(self, dice):
        """Both servers die in the middle of an upload in parts, unless that is slow to begin."""
        self.put_file(BIG_FILE, BIG_SIZE)
        deadline = time.monotonic() + 3
        until(lambda: self.open_uploads() or time.monotonic() > deadline, interval=0.03)
        time.sleep(dice.uniform(0, 0.1))
        self.restart_backing(BACKERS, signal.SIGKILL)

    def stop_backing(self, dice):
        """After the longest stop, its jobs have gone to the other, and it must not finish them."""
        pause(self.backers[dice.choice(BACKERS)], dice.choice([0.3, 4, 25]))

    def break_bucket_connections(self, dice):
        proxy = self.bucket_proxy
        proxy.hold()
        time.sleep(dice.choice([0.05, 1, 5]))
        dice.choice([proxy.release, proxy.cut])()
        proxy.replies_to_lose += 6

    def change_bucket_in_outage(self, dice):
        """A client and a stranger write the same object, and neither can know of the other."""
        path = f"{BACKED}/contested/{next(self.names)}"
        self.bucket_proxy.closed_off = True
        self.bucket_proxy.cut()
        ours = self.put_file(path, 20_000)
        assert ours, "a write failed because the bucket was away"
        self.put_object(theirs := f"{path} stranger 9000")
        self.conflicts[path] = theirs, ours
        time.sleep(dice.choice([0, 1, 4]))
        self.bucket_proxy.closed_off = False

    def kill_mount(self, dice):
        # It exits if it finds no leader as it starts, which is no crash.
        assert self.mount.poll() in (None, ExitCode.UNREACHABLE), "the mount has crashed"
        self.mount.kill()
        self.mount.wait(60)
        self.start_mount()

    def stop_mount(self, dice):
        pause(self.mount, dice.choice([0.05, 1.5, 5]))

    # The check.

    def open_uploads(self):
        """MinIO lists only the uploads of a key that is named in full."""
        key = BIG_FILE.removeprefix(f"{BACKED}/")
        return self.s3.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads", [])

    def versions(self):
        found = defaultdict(list)
        for page in self.s3.get_paginator("list_object_versions").paginate(Bucket=BUCKET):
            for entry in itertools.chain(page.get("Versions", ()), page.get("DeleteMarkers", ())):
                if not entry["Key"].endswith("/"):
                    version = Version(entry["LastModified"].timestamp(), self.label_in(entry))
                    found[f"{BACKED}/{entry['Key']}"].append((version, entry["IsLatest"]))
        return {
            path: [version for version, _ in sorted(each, key=lambda v: (v[1], v[0].wall_time))]
            for path, each in found.items()
        }

    def label_in(self, entry):
        if "Size" not in entry:
            return None
        where = {"Bucket": BUCKET, "Key": entry["Key"], "VersionId": entry["VersionId"]}
        return contents.label_of(self.s3.get_object(**where)["Body"].read())

    def check_history(self, fs, calls):
        def is_written_back():
            (status,) = self.admin.status().backings
            return status.dirty_files == status.conflicts and not status.deletions

        with contextlib.suppress(AssertionError):  # What is left is reported below.
            until(is_written_back, 120, interval=0.5)
        (status,) = self.admin.status().backings
        versions, keys = self.versions(), [key for key in self.keys if key.startswith(BACKED)]
        persisted = bucket_history.persisted_reads(calls, versions, keys)
        yield from super().check_history(fs, [*calls, *persisted])
        untouched = [*COLD, *(theirs for theirs, _ in self.conflicts.values())]
        yield from bucket_history.violations(calls, versions, keys, untouched)
        if not status.dirty_files == status.conflicts == len(self.conflicts):
            yield f"{len(self.conflicts)} files are in conflict, but the status is {status}"
        if any(each.poll() is not None for each in self.backers.values()):
            yield "a backing server has exited"
        if uploads := self.open_uploads():
            yield f"uploads were left unfinished: {uploads}"
        wanted = {path: of_path[-1].label for path, of_path in versions.items()}
        wanted |= {path: ours for path, (_, ours) in self.conflicts.items()}
        files = {path for path, stat in fs.walk(BACKED) if not stat.is_dir}
        for path in sorted((files | wanted.keys()) - {contents.path_of(LARGE)}):
            found = contents.label_of(fs.get(path)) if path in files else None
            if found != wanted.get(path):
                yield f"at the end {path} is {found}, but should be {wanted.get(path)}"

    def empty_store(self, fs):
        """Detaches the directory first, and checks that emptying the store changes no object."""

        def listing():
            return self.s3.list_objects_v2(Bucket=BUCKET)["Contents"]

        before = listing()
        for process in self.mount, *self.backers.values():
            process.terminate()
            process.wait(60)
        until(lambda: not self.admin.status().backings[0].servers, what="the servers to leave")
        self.admin.detach(BACKED, keep_dirty=True)
        super().empty_store(fs)
        assert listing() == before


def pause(process, seconds):
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.send_signal(signal.SIGCONT)
