"""Bounds how many of a client's open files read ahead."""

_MOST_READING_AHEAD = 16


class ReadAheadPermits:
    """Reading ahead holds connections between calls, so only so many open files may do it."""

    def __init__(self) -> None:
        # A list's `pop` and `append` are atomic, so threads can share this without a lock.
        self._free = [True] * _MOST_READING_AHEAD

    def take(self) -> bool:
        try:
            return self._free.pop()
        except IndexError:
            return False

    def give_back(self) -> None:
        self._free.append(True)
