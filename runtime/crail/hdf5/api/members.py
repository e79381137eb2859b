"""What a group's `keys`, `values` and `items` return."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any


class GroupKeys(KeysView[Any]):
    def __init__(self, group: Mapping[Any, Any]) -> None:
        super().__init__(group)
        self._group = group

    def __reversed__(self) -> Iterator[Any]:
        return iter(list(self._group)[::-1])

    def __repr__(self) -> str:
        return f"<KeysViewHDF5 {list(self)}>"


class GroupValues(ValuesView[Any]):
    """As in h5py, a link that leads nowhere gives None."""

    def __init__(self, group: Mapping[Any, Any]) -> None:
        super().__init__(group)
        self._group = group

    def __iter__(self) -> Iterator[Any]:
        return map(self._group.get, self._group)

    def __reversed__(self) -> Iterator[Any]:
        return map(self._group.get, reversed(list(self._group)))

    def __contains__(self, value: object) -> bool:
        return any(value == own for own in self)


class GroupItems(ItemsView[Any, Any]):
    def __init__(self, group: Mapping[Any, Any]) -> None:
        super().__init__(group)
        self._group = group

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((name, self._group.get(name)) for name in self._group)

    def __reversed__(self) -> Iterator[tuple[Any, Any]]:
        return ((name, self._group.get(name)) for name in reversed(list(self._group)))

    def __contains__(self, item: Any) -> bool:
        name, value = item
        return name in self._group and bool(value == self._group.get(name))
