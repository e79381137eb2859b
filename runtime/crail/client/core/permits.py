"""Bounds how many of a client's open files keep connections between calls.

A reader does that to read ahead, and a writer to leave blocks unconfirmed. A permit lapses once its
file has been idle for so long that the driver has taken its connections back. So neither an idle
file nor one that an interrupt has cut short keeps a permit from others.
"""

from crail.endpoints.copies import IDLE_READ_SECONDS, IDLE_WRITE_SECONDS


class Permits:
    """Threads share it without a lock. A race can give out one too many, which does no harm."""

    def __init__(self, most: int, seconds: float) -> None:
        self._most, self._seconds = most, seconds
        self._used_at: dict[object, float] = {}

    def take(self, holder: object, now: float) -> bool:
        """Gives a permit, or prolongs the one that `holder` has."""
        used_at = self._used_at
        if holder not in used_at and len(used_at) >= self._most:
            for other, at in used_at.copy().items():
                if now - at > self._seconds:
                    self.give_back(other)
            if len(used_at) >= self._most:
                return False
        used_at[holder] = now
        return True

    def give_back(self, holder: object) -> None:
        self._used_at.pop(holder, None)


class FilePermits:
    """Together they are fewer than a DataNode's connections, so that other callers get a turn."""

    def __init__(self) -> None:
        self.read_ahead = Permits(16, IDLE_READ_SECONDS + 1)
        self.write_behind = Permits(8, IDLE_WRITE_SECONDS + 1)
