from dataclasses import dataclass

import pytest

from crail.rpc.admission import ConnectionLimits, ConnectionTable


@dataclass(eq=False)
class Connection:
    idle_since: float
    is_watched: bool = False
    is_open: bool = True

    def abort(self):
        self.is_open = False


def test_watched_connections_have_room_of_their_own_and_no_more():
    table = ConnectionTable(ConnectionLimits(unproved=1, proved=2, watched=2))
    connections = [Connection(n, is_watched=n < 3) for n in range(6)]
    for connection in connections:
        table.add(connection)
        table.admit(connection)
    assert [c.idle_since for c in connections if c.is_open] == [0, 1, 4, 5]
    assert len(table.all()) == 4


@pytest.mark.parametrize("total", [15, 768, 4096, 8000, 20_000])
def test_limits_shrink_to_the_descriptors_that_there_are(total):
    most = ConnectionLimits(1024, 4096, 16384).within(total)
    assert min(most) > 0
    assert total - 2 <= sum(most) <= total
