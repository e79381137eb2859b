"""A table of the ways in which a file is closed, and of which of them publish it."""

import asyncio
import codecs
import contextlib
import gzip
import io
import tarfile
import zipfile
from contextlib import AsyncExitStack, ExitStack, closing

import pytest

from crail.client.blocking.closing import PublishedOnClose


class RecordingFile(PublishedOnClose):
    outcome = None

    def write(self, data):
        return len(data)

    def tell(self):
        return 0

    def _end(self, publish):
        super()._end(publish)
        self.outcome = self.outcome or ("published" if publish else "discarded")


def fail():
    raise KeyError


def succeed():
    pass


class Owner:
    """A wrapper as libraries write them: it closes its layers, whatever has happened."""

    def __init__(self, *layers):
        self.layers = layers

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            list(layer.close() for layer in self.layers[:-1])  # noqa: C400
        finally:
            self.layers[-1].close()


class AsyncOwner:
    def __init__(self, file):
        self.file = file

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.aclose()

    async def aclose(self):
        await asyncio.sleep(0)
        self.file.close()


@contextlib.contextmanager
def generator_around_with(file):
    with io.TextIOWrapper(file):
        yield


def stack_in_a_wrapper(file):
    stack = ExitStack()
    stack.enter_context(io.TextIOWrapper(file))
    return Owner(stack)


WRAPPERS = {
    "none": lambda file: file,
    "text": io.TextIOWrapper,
    "buffered": io.BufferedWriter,
    "text over buffered": lambda file: io.TextIOWrapper(io.BufferedWriter(file)),
    "codecs": codecs.getwriter("utf-8"),
    "closing": closing,
    "gzip": lambda file: Owner(gzip.GzipFile("", "wb", fileobj=file), file),
    "zip": lambda file: Owner(zipfile.ZipFile(file, "w"), file),
    "tar": lambda file: Owner(tarfile.open(fileobj=file, mode="w|"), file),  # noqa: SIM115
    "generator expression": lambda file: Owner(file, io.BytesIO()),
    "generator around with": generator_around_with,
    "stack in a wrapper": stack_in_a_wrapper,
}


def plain_with(manager, body):
    with manager:
        body()


def in_a_handler_that_raises_again(manager, body):
    try:
        body()
    except KeyError:
        with manager:
            raise
    else:
        plain_with(manager, succeed)


def exit_stack(manager, body):
    with ExitStack() as stack:
        stack.enter_context(manager)
        body()


def nested_exit_stacks(manager, body):
    with ExitStack() as outer:
        outer.enter_context(ExitStack()).enter_context(manager)
        body()


def exit_stack_whose_callback_is_the_body(manager, body):
    with ExitStack() as stack:
        stack.enter_context(manager)
        stack.callback(body)


async def with_in_a_task(manager, body):
    with manager:
        await asyncio.sleep(0)
        body()


async def async_exit_stack(manager, body):
    async with AsyncExitStack() as stack:
        stack.enter_context(manager)
        stack.push_async_callback(asyncio.sleep, 0)
        body()


def run(scenario, *arguments):
    with contextlib.suppress(KeyError):
        if coroutine := scenario(*arguments):
            asyncio.run(coroutine)


BLOCKS = [
    plain_with,
    in_a_handler_that_raises_again,
    exit_stack,
    nested_exit_stacks,
    exit_stack_whose_callback_is_the_body,
    with_in_a_task,
    async_exit_stack,
]
ENDS = [(succeed, "published"), (fail, "discarded")]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_end_of_a_block_decides_through_any_wrapper(wrapper, block):
    for body, outcome in ENDS:
        run(block, WRAPPERS[wrapper](file := RecordingFile()), body)
        assert file.outcome == outcome


async def async_with(file, body):
    async with AsyncOwner(file):
        body()


async def aclosing(file, body):
    async with contextlib.aclosing(AsyncOwner(file)):
        body()


async def async_manager_on_a_stack(file, body):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(AsyncOwner(file))
        body()


async def async_generator_around_with(file, body):
    @contextlib.asynccontextmanager
    async def opened():
        async with AsyncOwner(file):
            yield

    async with opened():
        body()


def opened_in_the_handler(file, body):
    try:
        fail()
    except KeyError:
        file.__init__()
        with io.TextIOWrapper(file):
            if body is fail:
                raise


@pytest.mark.parametrize(
    "block",
    [
        async_with,
        aclosing,
        async_manager_on_a_stack,
        async_generator_around_with,
        opened_in_the_handler,
    ],
)
def test_the_end_of_other_blocks_decides_too(block):
    for body, outcome in ENDS:
        run(block, file := RecordingFile(), body)
        assert file.outcome == outcome


def in_except(file):
    try:
        fail()
    except KeyError:
        file.close()


def in_finally(file):
    with contextlib.nullcontext():
        try:
            fail()
        finally:
            file.close()


def closing_generator(file):
    try:
        yield
    finally:
        file.close()


def in_a_generator_context_manager(file):
    plain_with(contextlib.contextmanager(closing_generator)(file), fail)


def in_a_generator_context_manager_on_a_stack(file):
    exit_stack(contextlib.contextmanager(closing_generator)(file), fail)


def in_a_generator_that_is_closed(file):
    next(generator := closing_generator(file))
    plain_with(closing(generator), fail)


def as_a_callback(file):
    with ExitStack() as stack:
        stack.callback(file.close)
        fail()


def in_a_pushed_function(file):
    with ExitStack() as stack:
        stack.push(lambda *_: file.close())
        fail()


def by_closing_a_stack_in_finally(file):
    stack = ExitStack()
    stack.enter_context(closing(file))
    try:
        fail()
    finally:
        stack.close()


def after_the_stack_has_suppressed_the_error(file):
    with ExitStack() as stack:
        stack.enter_context(closing(file))
        stack.enter_context(contextlib.suppress(KeyError))
        fail()


async def as_an_async_callback(file):
    async with AsyncExitStack() as stack:
        stack.push_async_callback(AsyncOwner(file).aclose)
        fail()


async def in_an_async_generator_context_manager(file):
    @contextlib.asynccontextmanager
    async def opened():
        try:
            yield
        finally:
            await AsyncOwner(file).aclose()

    async with opened():
        fail()


async def in_a_task_that_the_failing_loop_cancels(file):
    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            file.close()

    task = asyncio.create_task(work())
    await asyncio.sleep(0)
    assert not task.done()
    fail()


@pytest.mark.parametrize("wrap", [lambda file: file, io.TextIOWrapper], ids=["bare", "text"])
@pytest.mark.parametrize(
    "close",
    [
        in_except,
        in_finally,
        in_a_generator_context_manager,
        in_a_generator_context_manager_on_a_stack,
        in_a_generator_that_is_closed,
        as_a_callback,
        in_a_pushed_function,
        by_closing_a_stack_in_finally,
        after_the_stack_has_suppressed_the_error,
        as_an_async_callback,
        in_an_async_generator_context_manager,
        in_a_task_that_the_failing_loop_cancels,
    ],
)
def test_a_close_that_the_program_meant_publishes(close, wrap):
    run(close, wrap(file := RecordingFile()))
    assert file.outcome == "published"


@pytest.mark.parametrize("block", BLOCKS)
def test_an_exit_may_write_a_report_of_its_own(block):
    class Reporter(contextlib.nullcontext):
        def __exit__(self, *_):
            self.file = RecordingFile()
            self.file.close()

    run(block, reporter := Reporter(), fail)
    assert reporter.file.outcome == "published"


@pytest.mark.parametrize("wrap", [io.TextIOWrapper, io.BufferedWriter])
def test_a_dropped_wrapper_announces_its_close(wrap):
    wrap(file := RecordingFile())
    assert (file.closed, file.outcome) == (False, None)
    file.close()
    assert file.outcome == "published"
