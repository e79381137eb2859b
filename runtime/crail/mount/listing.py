"""An open directory, which is read from the NameNode a page at a time."""

import operator
import time
from collections.abc import Callable

from crail.mount.nodes import Node
from crail.wire import limits
from crail.wire.records import Entry

Page = tuple[tuple[str, Entry], ...]
# A name, with what the NameNode said of it or with its node, if the store does not have it.
Item = tuple[str, Entry | Node]


class Listing:
    """Items are numbered in name order, after `.` and `..`. The kernel reads it serially."""

    # The items in hand, the number of the first, and when the NameNode was asked for them.
    _items: list[Item]
    _first: int
    asked_at: float
    _is_done: bool

    def __init__(self, node: Node, fetch: Callable[[Node, str], tuple[Page, list[Node]]]) -> None:
        """`fetch` gives the stored entries after a name, and all the unstored ones."""
        self.node = node
        self._fetch = fetch
        self._rewind()

    def items_from(self, position: int) -> list[Item]:
        """Some of the items from this one on. At the end there are none."""
        if position < self._first or not position:
            self._rewind()
        while position >= self._first + len(self._items) and not self._is_done:
            self._first += len(self._items)
            self._items = self._next_items()
        return self._items[position - self._first :]

    def _rewind(self) -> None:
        node = self.node
        self._items = [(".", node), ("..", node.parent or node)]
        self._first, self._after, self._is_done, self.asked_at = 0, "", False, 0.0

    def _next_items(self) -> list[Item]:
        after, self.asked_at = self._after, time.monotonic()
        page, unstored = self._fetch(self.node, after)
        self._is_done = len(page) < limits.BATCH
        self._after = page[-1][0] if page else after
        own: dict[str, Entry | Node] = {
            node.name: node
            for node in unstored
            if node.name > after and (self._is_done or node.name <= self._after)
        }
        if not own:
            return list(page)
        return sorted((dict(page) | own).items(), key=operator.itemgetter(0))
