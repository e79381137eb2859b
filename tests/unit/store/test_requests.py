import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crail.wire import limits
from crail.wire.errors import ProtocolError
from crail.wire.framing import decode, encode
from crail.wire.requests import decode_request

SIZES = st.sampled_from([0, 1, 15, 16, 31, 32, 255, 256, 65535, 65536])
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(1 << 63), (1 << 64) - 1)
    | st.floats(allow_nan=False)
    | SIZES.map(bytes)
    | SIZES.map(lambda size: "x" * size)
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=20))


def items_in(value):
    return 1 + (sum(map(items_in, value)) if isinstance(value, list) else 0)


@settings(max_examples=40, deadline=None)
@given(VALUES)
def test_a_request_may_have_exactly_as_many_items_as_the_limit(value):
    assert decode_request(encode(value)) == decode(encode(value))
    room = limits.REQUEST_ITEMS - items_in([value, []])
    assert decode_request(full := encode([value, [1000] * room])) == decode(full)
    with pytest.raises(ProtocolError, match="over 32768 items"):
        decode_request(encode([value, [1000] * (room + 1)]))


@pytest.mark.parametrize("length", [15, 1000, 3000])
def test_a_small_request_cannot_take_memory_by_announcing_arrays(length):
    request = (b"\xdc" + length.to_bytes(2)) * 1000 + bytes(10)
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match="cut short"):
            decode_request(request)
        assert tracemalloc.get_traced_memory()[1] < 300_000
    finally:
        tracemalloc.stop()
