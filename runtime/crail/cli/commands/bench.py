import contextlib
import errno
import itertools
import random
import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click

import crail
from crail.cli import store
from crail.cli.failures import unwind_on_sigterm
from crail.cli.options import Seconds, Size, json_option
from crail.cli.output import print_json, print_table
from crail.wire.quantities import format_size

_DEFAULT_SIZE = 128 << 20
_PAGE = 4 << 10
_VALUE = 1 << 10
_BATCH = 256
# The files expire, so a run that is killed does not hold space for good.
_TTL = 3600


class _Result(NamedTuple):
    name: str
    calls: int
    bytes_per_second: float
    operations_per_second: float
    median_seconds: float
    p99_seconds: float


@click.command()
@click.option(
    "--size",
    type=Size(64 << 10, 16 << 30),
    help="Of the large file.  [default: 128Mi, or less in a cluster with little room]",
)
@click.option(
    "--seconds",
    type=Seconds(maximum=600),
    default=1.0,
    show_default=True,
    help="For each measurement.",
)
@json_option
def bench(size: int | None, seconds: float, as_json: bool) -> None:
    """Measure the cluster from here, with one client.

    It works in a directory of its own, which it removes, and checks every byte that it reads.
    CRAIL_TRANSPORT chooses the transport.
    """
    fs = store.client()
    copies = fs.stat("/").replication
    size = size or _size_that_fits(copies)
    unwind_on_sigterm()
    with _scratch(fs) as directory:
        results = list(_measure_all(fs, directory, size, seconds))
    moved = fs.counters()
    if as_json:
        rows = [result._asdict() for result in results]
        print_json({"size": size, "replication": copies, "moved": moved, "results": rows})
        return
    transports = " and ".join(name for name, count in moved.items() if count)
    click.echo(f"{fs.url}: a file of {format_size(size)}, replication {copies}, over {transports}")
    print_table([("TEST", "MB/S", "OPS/S", "MEDIAN", "P99"), *map(_row, results)])


def _size_that_fits(copies: int) -> int:
    with store.admin() as admin:
        free = sum(m.capacity - m.needed for m in admin.status().datanodes if m.state == "live")
    # An overwrite needs room for both versions of the file. Half is left for the cluster's users.
    return max(64 << 10, min(_DEFAULT_SIZE, free // (4 * copies) // _PAGE * _PAGE))


@contextlib.contextmanager
def _scratch(fs: "crail.Client") -> Iterator[str]:
    directory = f"/.bench-{secrets.token_hex(6)}"
    fs.mkdir(directory, ttl=_TTL)
    try:
        yield directory
    finally:
        fs.remove(directory, recursive=True)


def _measure_all(
    fs: "crail.Client", directory: str, size: int, seconds: float
) -> Iterator[_Result]:
    def measure(
        name: str,
        call: Callable[[int], Any],
        nbytes: int,
        check: Callable[[int, Any], bool] | None = None,
        operations: int = 1,
    ) -> _Result:
        times: list[float] = []
        deadline = time.monotonic() + seconds
        while not times or time.monotonic() < deadline:
            began = time.perf_counter()
            found = call(len(times))
            took = time.perf_counter() - began
            if check and not check(len(times), found):
                raise OSError(errno.EIO, f"{name}: what was read differs from what was written")
            times.append(took)
        times.sort()
        rate = len(times) * operations / sum(times)
        p99 = times[len(times) * 99 // 100]
        return _Result(name, len(times), rate * nbytes, rate, statistics.median(times), p99)

    rng, large = random.Random(), f"{directory}/large"
    data = b"".join(rng.randbytes(min(1 << 20, size - at)) for at in range(0, size, 1 << 20))
    buffer = bytearray(size)

    def read(_: int) -> int:
        with fs.open(large) as file:
            return file.readinto(buffer)

    def check_read(_: int, count: int) -> bool:
        correct = count == size and buffer == data
        # Spoil every page, so that the next check passes only if the next read fills the buffer.
        buffer[::_PAGE] = bytes(len(range(0, size, _PAGE)))
        return correct

    yield measure("write", lambda _: fs.put(large, data), size)
    yield measure("read", read, size, check_read)

    offsets = [rng.randrange(size // _PAGE) * _PAGE for _ in range(4096)]
    pages = [data[offset : offset + _PAGE] for offset in offsets]
    with fs.open(large) as file:
        yield measure(
            "random read 4Ki",
            lambda n: file.pread(_PAGE, offsets[n % len(offsets)]),
            _PAGE,
            lambda n, found: found == pages[n % len(pages)],
        )

    values = {f"{directory}/{n}": rng.randbytes(_VALUE) for n in range(_BATCH)}
    paths, expected = list(values), list(values.values())
    next_values = itertools.cycle(values.items())
    yield measure("put 1Ki", lambda _: fs.put(*next(next_values)), _VALUE)
    yield measure("put_many 1Ki", lambda _: fs.put_many(values), _VALUE, operations=_BATCH)
    yield measure(
        "get 1Ki",
        lambda n: fs.get(paths[n % _BATCH]),
        _VALUE,
        lambda n, found: found == expected[n % _BATCH],
    )
    yield measure(
        "get_many 1Ki", lambda _: fs.get_many(paths), _VALUE, lambda _, x: x == expected, _BATCH
    )


def _row(result: _Result) -> tuple[str, ...]:
    rates = f"{result.bytes_per_second / 1e6:,.1f}", f"{result.operations_per_second:,.0f}"
    return result.name, *rates, _duration(result.median_seconds), _duration(result.p99_seconds)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"
