"""A client stays usable and right after an interrupt at any step, and in a signal handler."""

import contextlib
import gc
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

import crail
from crail.client.blocking import renewer
from crail.client.core.splits import sets
from crail.rpc import pool
from tests.cluster import Cluster
from tests.data import KIB, noise
from tests.stepping import Alarm, Stepper, interrupt, signals_go_to
from tests.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:.*never closed", "ignore:.*never awaited")

BLOCK = 64 * KIB
OLD, NEW = noise(3 * BLOCK + 100), noise(3 * BLOCK + 200)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, "128Mi", block_size=BLOCK, lease_time=1, replication=1) as cluster:
        cluster.connect().put_many({"/bag/a": OLD, "/bag/b": b"small", "/bag/c": NEW})
        yield cluster


@pytest.fixture
def fs(cluster):
    """Afterwards, no connection may be left in use."""
    with cluster.connect(transport="tcp", timeout=20) as fs:
        yield fs
        gc.collect()
        pools = [each() for each in pool._pools.copy()]
        until(lambda: all(each.size == each.idle for each in pools if each))


def check_client(fs, place):
    assert fs.get("/bag/b") == b"small", place
    assert fs.get("/bag/a") == OLD, place


def in_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result(60)


def steps(operation, handler=interrupt):
    """Yields each outcome and where it was disturbed. An interrupt's frames live meanwhile."""
    stepper = Stepper(handler)
    while stepper.goes_on:
        yield stepper.run(operation), stepper.place


@pytest.mark.parametrize(
    "operation",
    [
        lambda fs: fs.stat("/bag/c"),
        lambda fs: fs.stat_many(["/bag/c"]),
        lambda fs: fs.get_many(["/bag/c", "/bag/b"]),
    ],
    ids=["call", "pipeline", "blocks"],
)
def test_a_read_may_be_interrupted_anywhere(fs, operation):
    expected = operation(fs)
    for outcome, place in steps(lambda: operation(fs)):
        assert outcome == expected or isinstance(outcome, KeyboardInterrupt), place
        check_client(fs, place)


@pytest.mark.parametrize(
    "operation",
    [
        lambda fs: fs.stat_many(["/bag/c"]),
        lambda fs: fs.get_many(["/bag/c", "/bag/b"], on_error="return"),
        lambda fs: fs.put_many({"/timed/a": b"small", "/timed/b": OLD}, on_error="return"),
    ],
    ids=["calls", "reads", "writes"],
)
def test_a_handlers_time_limit_is_not_taken_for_a_failure_and_retried(fs, operation):
    def ring():
        raise Alarm

    operation(fs)
    stepper = Stepper(ring)
    while stepper.goes_on:
        outcome = stepper.run(lambda: operation(fs))
        assert isinstance(outcome, Alarm) or stepper.ignored or not stepper.goes_on, stepper.place
    check_client(fs, "afterwards")


@pytest.mark.parametrize(
    ("transport", "only"),
    [("tcp", ("/endpoints/", "/rpc/", "/net/", "/session.py")), ("shm", ("/shm.py", "/group.py"))],
    ids=["tcp", "shm"],
)
def test_the_first_connections_may_be_interrupted_or_used_by_a_handler(cluster, transport, only):
    def read_and_interrupt():
        assert in_another_thread(lambda: fs.get("/bag/b")) == b"small"
        assert fs.get("/bag/a") == OLD
        raise KeyboardInterrupt

    stepper = Stepper(read_and_interrupt, only)
    while stepper.goes_on:
        with crail.Client(cluster.url, cluster.token, transport) as fs:
            stepper.run(lambda: fs.open("/bag/c").pread(10, 0))
            assert fs.get("/bag/c") == NEW, stepper.place


def read_on(file):
    file.seek(0)
    buffer = bytearray(BLOCK + 50)
    parts = file.read(10), file.readline(), file.read(BLOCK), buffer[: file.readinto(buffer)]
    return b"".join((*parts, file.read1(), file.read()))


def test_an_interrupted_reader_stands_between_two_reads(fs):
    with fs.open("/bag/a") as file:
        line = OLD.index(b"\n", 10) + 1
        between = {0, 10, line, line + BLOCK, line + 2 * BLOCK + 50, 3 * BLOCK, len(OLD)}
        for outcome, place in steps(lambda: read_on(file)):
            assert outcome == OLD or isinstance(outcome, KeyboardInterrupt), place
            assert (position := file.tell()) in between, place
            assert file.read() == OLD[position:], place
        assert in_another_thread(lambda: read_on(file)) == OLD


def test_a_handler_may_read_the_file_whose_read_it_interrupted(fs):
    def read_elsewhere():
        position = file.tell()
        file.seek(BLOCK - 5)
        assert file.read(2 * BLOCK) == OLD[BLOCK - 5 : 3 * BLOCK - 5]
        file.seek(position)

    with fs.open("/bag/a") as file:
        for outcome, place in steps(lambda: read_on(file), read_elsewhere):
            assert outcome == OLD, place


def test_an_interrupted_bag_skips_nothing(fs):
    def read_all():
        parts.append(bag.read(100))
        parts.append(bag.read(len(OLD)))
        parts.append(bag.read())

    stepper = Stepper(interrupt, ("/bag.py", "/listings.py", "/client.py", "/reader.py"))
    while stepper.goes_on:
        with fs.open_bag("/bag") as bag, contextlib.suppress(OSError):
            parts = []
            stepper.run(read_all)
            assert b"".join(parts) + bag.read() == OLD + b"small" + NEW, stepper.place


def write_new(file):
    file.write(NEW[:100])
    file.write(NEW[100 : 2 * BLOCK + 7])
    file.write(bytearray(NEW[2 * BLOCK + 7 :]))


def wait_until_no_block_is_lost(cluster, fs):
    """The client stays busy meanwhile, so its lease does not lapse for want of use."""
    gc.collect()
    until(lambda: fs.put("/busy", OLD) and cluster.used() == fs.usage().stored, timeout=30)


def test_an_interrupted_put_is_whole_or_absent(cluster, fs):
    fs.put("/put", OLD)
    for _, place in steps(lambda: fs.put("/put", NEW)):
        assert fs.get("/put") in (OLD, NEW), place
    assert fs.get("/put") == NEW
    wait_until_no_block_is_lost(cluster, fs)


def test_an_interrupted_writer_that_goes_on_never_publishes_a_gap(cluster, fs):
    def write_and_close():
        file.write(NEW[:100])
        left.pop()
        file.write(NEW[100 : 2 * BLOCK + 7])
        left.pop()
        file.close()

    stepper = Stepper(interrupt, ("/blocking/", "/writ", "/upload.py", "/held.py"))
    while stepper.goes_on:
        fs.put("/written", b"old")
        file, left = fs.open("/written", "wb"), [1, 2]
        stepper.run(write_and_close)
        if left:
            with contextlib.suppress(OSError):
                file.write(b"after the gap")
            with pytest.raises(OSError, match="nothing was published"):
                in_another_thread(file.close)
        else:
            in_another_thread(file.close)
        whole = [] if left else [NEW[: 2 * BLOCK + 7]]
        assert fs.get("/written") in (b"old", *whole), stepper.place
    file = None
    wait_until_no_block_is_lost(cluster, fs)


def test_an_interrupted_edit_is_whole_or_absent(cluster, fs):
    def edit():
        with fs.open("/edited", "r+b") as file:
            file.seek(BLOCK - 2)
            file.write(file.read(4)[::-1])
            file.truncate(2 * BLOCK)

    edited = OLD[: BLOCK + 2] + OLD[BLOCK - 2 : BLOCK + 2][::-1] + OLD[BLOCK + 6 : 2 * BLOCK]
    stepper = Stepper(interrupt, ("/editing.py", "/writable.py", "/upload.py"))
    fs.put("/edited", OLD)
    while stepper.goes_on:
        stepper.run(edit)
        if (found := fs.get("/edited")) != OLD:
            assert found == edited, stepper.place
            fs.put("/edited", OLD)
    wait_until_no_block_is_lost(cluster, fs)


@pytest.mark.parametrize("action", ["write", "close", "discard"])
def test_a_handler_may_use_the_file_whose_write_it_interrupted(cluster, fs, action):
    ends = 0, 100, 2 * BLOCK + 7, len(NEW)
    allowed = {
        "write": [NEW[:end] + b"!" + NEW[end:] for end in ends],
        "close": [NEW[:end] for end in ends],
        "discard": [b"old"],
    }[action]

    def handle():
        try:
            file.write(b"!") if action == "write" else getattr(file, action)()
        except (RuntimeError, OSError) as error:
            refusals.append(error)

    stepper = Stepper(handle, ("/blocking/", "/writ", "/upload.py", "/held.py"))
    while stepper.goes_on:
        fs.put("/handled", b"old")
        refusals = []
        with fs.open("/handled", "wb") as file, contextlib.suppress(ValueError):
            stepper.run(lambda: write_new(file))
        expected = allowed if stepper.goes_on else [NEW]
        if refusals:
            # A refusal leaves the file as it is, unless it says that nothing was published.
            expected = [b"old" if isinstance(refusals[0], OSError) else NEW]
        assert fs.get("/handled") in expected, stepper.place
        assert all("signal handler" in str(refusal) for refusal in refusals)
    wait_until_no_block_is_lost(cluster, fs)


def test_a_handler_may_save_a_checkpoint_during_any_step_of_a_put(fs):
    def save():
        fs.put("/checkpoint", OLD)
        assert fs.get("/checkpoint") == OLD

    # Only these hold anything that two uploads share.
    stepper = Stepper(save, ("/pool.py", "/group.py", "/leases.py", "/renewer.py", "/framing.py"))
    while stepper.goes_on:
        stepper.run(lambda: fs.put("/put", NEW))
        assert fs.get("/put") == NEW, stepper.place


def test_a_handler_may_wait_for_a_thread_that_writes_during_a_first_write(cluster, monkeypatch):
    """A handler that saves an HDF5 file does so."""

    def save():
        thread = threading.Thread(target=fs.put, args=("/checkpoint", OLD), daemon=True)
        thread.start()
        thread.join(20)
        assert not thread.is_alive(), stepper.place

    monkeypatch.setattr(renewer, "_LOCK_SECONDS", 0.01)
    stepper = Stepper(save, ("/renewer.py", "/leases.py"))
    while stepper.goes_on:
        with crail.Client(cluster.url, cluster.token) as fs:
            stepper.run(lambda: fs.put("/put", NEW))


def test_an_interrupted_text_file_of_fsspec_is_whole_or_absent(cluster, fs):
    def write():
        with fsspec.open("crail:///text", "w", url=cluster.url, token=cluster.token) as file:
            file.write("a" * BLOCK)
            file.write("b" * BLOCK)

    write()
    stepper = Stepper(interrupt, ("/integrations/files.py", "/closing.py", "/tally.py", "/writ"))
    while stepper.goes_on:
        fs.put("/text", b"old")
        with contextlib.suppress(OSError):  # The wrapper goes on to close, which then fails.
            stepper.run(write)
        assert fs.get("/text") in (b"old", b"a" * BLOCK + b"b" * BLOCK), stepper.place


def test_a_loop_that_is_begun_again_after_an_interrupt_misses_no_split(fs):
    def loop():
        for split in fs.splits("job"):
            with split:
                done.add(split.read())

    fs.put("/input", b"ab")
    stepper = Stepper(interrupt, ("/splits", "/renewer", "/leases", "/requests"))
    while stepper.goes_on:
        done = set()
        fs.create_splits("job", "/input", size=1, lease=600)
        stepper.run(loop)
        loop()
        assert done == {b"a", b"b"}, stepper.place
        assert fs.splits_status("job").done == 2, stepper.place
        fs.remove_splits("job")


@pytest.mark.parametrize("is_complete", [False, True])
def test_an_interrupt_gives_up_a_draft_of_splits_but_no_whole_set(fs, monkeypatch, is_complete):
    async def interrupted(driver, name, call, *arguments):
        reply = await ask(driver, name, call, *arguments)
        if call.name == "add_split_inputs":
            raise KeyboardInterrupt
        return reply

    ask, name = sets.ask, f"draft-{is_complete}"
    paths = ["/bag/b"] * (1 if is_complete else 2000)
    with monkeypatch.context() as patch:
        patch.setattr(sets, "ask", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fs.create_splits(name, paths)
    if not is_complete:
        fs.create_splits(name, paths)
    assert fs.splits_status(name).total == len(paths)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_real_signals_at_random_moments(cluster, transport):
    def write():
        with fs.open("/random", "wb") as writer:
            write_new(writer)

    def ring(*_):
        if is_armed:
            raise KeyboardInterrupt

    fs, chance, interrupts = cluster.connect(transport=transport), random.Random(0), 0
    fs.put("/random", NEW)
    file, is_armed = fs.open("/bag/a"), False
    operations = write, lambda: read_on(file), lambda: fs.stat_many(["/bag"] * 1100)
    with signals_go_to(ring):
        while interrupts < 200:
            try:
                try:
                    is_armed = True
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
                    chance.choice(operations)()
                finally:
                    is_armed = False
            except KeyboardInterrupt:
                is_armed, interrupts = False, interrupts + 1
            position = file.tell()
            assert in_another_thread(file.read) == OLD[position:]
            assert fs.get("/random") == NEW
    wait_until_no_block_is_lost(cluster, fs)
