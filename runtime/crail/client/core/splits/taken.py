"""A split that the program has been given, apart from how its methods wait."""

import traceback

from crail.client.core.driver import Driver
from crail.client.core.splits.consumer import SplitConsumer
from crail.client.core.splits.input import SplitInput
from crail.wire import limits
from crail.wire.splits import SplitAssignment


class TakenSplit:
    # This is what `__del__` finds if `__init__` is interrupted.
    _is_settled = True

    def __init__(self, assignment: SplitAssignment, consumer: SplitConsumer) -> None:
        self._open(assignment, consumer.driver)
        self._number = assignment.number
        self._consumer = consumer
        self._was_read = self._is_settled = False
        consumer.note_received(self._number)

    def __del__(self) -> None:
        if not self._is_settled:
            failure = "it was read, and then dropped without done()" if self._was_read else None
            self._consumer.note_dropped(self._number, failure)

    def __repr__(self) -> str:
        return f"<crail.Split {self.index} of {self.path!r}>"

    def _open(self, assignment: SplitAssignment, driver: Driver) -> None:
        self.index = assignment.input_index
        self.path = assignment.path
        self._input = SplitInput(driver, assignment)

    async def _offset(self) -> int:
        return (await self._input.bounds())[0]

    async def _size(self) -> int:
        start, end = await self._input.bounds()
        return end - start

    async def _read(self) -> bytes:
        self._was_read = True
        return await self._input.read()

    async def _settle(self, done: bool, error: BaseException | None = None) -> None:
        """An interrupt, an exit or a cancellation says nothing about the split."""
        if not self._is_settled:
            failure = describe_error(error) if isinstance(error, Exception) else None
            await self._consumer.settle(self._number, done, failure)
            self._is_settled = True


def describe_error(error: Exception) -> str:
    """One short line that any other worker can safely print."""
    line = "".join(traceback.format_exception_only(type(error), error)).partition("\n")[0]
    return repr(line[: limits.LABEL_LENGTH])[1:-1][: limits.LABEL_LENGTH]
