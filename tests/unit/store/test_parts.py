"""The store's small pure parts."""

import contextlib
import errno
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crail.client.core.splits import records
from crail.endpoints import blocking
from crail.namenode.state import writers
from crail.namenode.state.core import State, StoreSettings
from crail.namenode.state.freelist import FreeList
from crail.namenode.state.membership import Membership
from crail.rpc.security import ServerSecurity
from crail.wire import limits
from crail.wire.addresses import Address, parse_url
from crail.wire.arena import PAGE
from crail.wire.blocks import Copy
from crail.wire.cluster import Registration
from crail.wire.errors import ProtocolError, from_wire, to_wire
from crail.wire.framing import LENGTH, Frames, decode, decode_reply, encode, encode_result
from crail.wire.handshake import PROTOCOL, Greeting, Route, ServerHandshake, introduce
from crail.wire.paths import names_of, normalize
from crail.wire.quantities import parse_quantity, parse_size
from crail.wire.records import AllocationRequest, Contact
from tests.data import raises_errno
from tests.unit.store.invariants import pages_of

GREETING = Greeting("NameNode", "c1")
MESSAGES = st.recursive(
    st.none() | st.integers(-5, 5) | st.binary(max_size=17) | st.sampled_from(["crail", "OSError"]),
    lambda inner: st.lists(inner, max_size=5),
).map(encode) | st.binary(max_size=40)


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("crail://demo.default.svc", Address("demo.default.svc", 9060)),
        (" CRAIL://host:1234/\n", Address("host", 1234)),
        ("host", Address("host", 9060)),
        ("10.0.0.1:80", Address("10.0.0.1", 80)),
        ("crail://[fd00::1]:80", Address("fd00::1", 80)),
        ("crail://[::1]", Address("::1", 9060)),
        ("fd00::1", Address("fd00::1", 9060)),
    ],
)
def test_urls_as_people_type_them(url, address):
    assert parse_url(url) == parse_url(address.url)
    assert parse_url(url).addresses == (address,)


@pytest.mark.parametrize("url", ["crail://a:9060,[::1]:7", " [0::1]:7, A/", "a,[::1]:7,a:9060"])
def test_a_url_of_several_namenodes_has_one_spelling(url):
    assert parse_url(url).url == "crail://[::1]:7,a:9060"


@pytest.mark.parametrize("url", ["a,", "crail://,a", "crail://a,crail://", "a:1,b:2/dir", "a,9060"])
def test_a_bad_list_of_namenodes_is_quoted_with_the_right_form(url):
    with pytest.raises(ValueError, match="write crail://HOST:PORT,HOST:PORT"):
        parse_url(url)


@pytest.mark.parametrize(
    "url", ["", "crail://", "crail:///dir", "crail://dir/file", "http://host", "host:99999", "a..b"]
)
def test_a_bad_url_is_quoted_with_the_right_form(url):
    with pytest.raises(ValueError, match="write crail://HOST"):
        parse_url(url)


@given(st.text("ab./ é", min_size=1, max_size=12))
def test_a_normal_path_stays_as_it_is_and_can_be_made(path):
    with contextlib.suppress(ValueError):
        path = normalize(path)
    if path == "/" or ".." not in path.split("/"):
        assert normalize(path) == path == "/" + "/".join(names_of(path))


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("", "empty"),
        ("/a/../..", "out of the store's root"),
        ("/\udcff", "not UTF-8"),
        ("/a\0", "NUL"),
        ("crail:///a", "is a URL"),
        ("/a" * 300, "256 names deep"),
        ("/" + "x" * 256, "255 bytes"),
        ("/ab" * 2000, "4096 bytes"),
    ],
)
def test_a_bad_path_is_refused_with_its_cause(path, cause):
    with pytest.raises((ValueError, OSError), match=cause):
        names_of(normalize(path))


@given(st.lists(st.binary(max_size=30)), st.integers(1, 20))
def test_frames_come_out_whole_however_the_stream_is_cut(messages, step):
    stream = b"".join(LENGTH.pack(len(message)) + message for message in messages)
    frames, found = Frames(), []
    for start in range(0, len(stream), step):
        frames.feed(stream[start : start + step])
        found += iter(frames.next, None)
    assert (found, frames.pending) == (messages, b"")


def server_handshake(token="token", tls=True, route=Route.LOOPBACK):
    return ServerHandshake(ServerSecurity(token, tls), GREETING, route)


def introduce_with(exchange, tokens=("token",), wants_tls=False):
    return introduce(tokens, exchange, lambda: b"a certificate", wants_tls)


@given(st.lists(MESSAGES, max_size=3))
def test_nothing_gets_past_the_handshake_without_the_token(messages):
    handshake, hello = server_handshake(), encode(("crail", PROTOCOL, bytes(16), False))
    with contextlib.suppress(ProtocolError, PermissionError):
        for message in [hello, *messages][len(messages) % 2 :]:
            handshake.answer(message)
    assert not handshake.admitted


@given(MESSAGES | st.just(encode_result((bytes(16), False))), MESSAGES)
def test_a_client_believes_no_server_without_the_token(challenge, greeting):
    replies = iter([challenge, greeting])
    with pytest.raises(OSError, match="Errno"):
        introduce_with(lambda _: next(replies))


def test_a_handshake_cannot_be_replayed_or_reflected():
    def recording(message):
        said.append(message)
        return handshake.answer(message)

    said, handshake = [], server_handshake()
    assert introduce_with(recording) == GREETING
    second = server_handshake()
    second.answer(said[0])
    with pytest.raises(PermissionError):
        second.answer(said[1])

    def reflecting(message):
        first = decode(message)[0]
        return encode_result((bytes(16), False) if first == "crail" else (first, b""))

    with pytest.raises(PermissionError, match="the server does not hold the token"):
        introduce_with(reflecting)


def test_a_server_that_does_not_encrypt_cannot_pass_for_another():
    def as_another_member(message):
        return handshake.answer(message).replace(b"NameNode", b"DataNode")

    assert not introduce_with(server_handshake(tls=False).answer, wants_tls=True).tls
    handshake = server_handshake(tls=False)
    with pytest.raises(PermissionError, match="the server does not hold the token"):
        introduce_with(as_another_member, wants_tls=True)
    with pytest.raises(OSError, match="on TCP alone"):
        introduce_with(server_handshake(route=Route.NOT_TCP).answer, wants_tls=True)


def test_a_connection_is_outdated_by_the_end_of_its_token_or_the_start_of_tls():
    handshake = server_handshake("old", tls=False, route=Route.NETWORK)
    introduce_with(handshake.answer, tokens=("new", "old"))
    assert not handshake.is_outdated(["new", "old"], tls=False)
    assert handshake.is_outdated(["new"], tls=False)
    assert handshake.is_outdated(["new", "old"], tls=True)


@pytest.mark.parametrize(
    "error",
    [FileNotFoundError(errno.ENOENT, "gone", "/a"), OSError(errno.ESTALE, "old"), KeyError("k")],
)
def test_errors_cross_the_wire_as_themselves(error):
    crossed = from_wire(decode(encode(to_wire(error))))
    assert (type(crossed), str(crossed)) == (type(error), str(error))


def test_a_servers_own_bug_is_an_io_error():
    with raises_errno(errno.EIO, "ZeroDivisionError"):
        decode_reply(encode((to_wire(ZeroDivisionError()), None)))


@given(st.text("0123456789.eE+-kKmMgGiB ", max_size=8) | st.text(max_size=5))
def test_any_text_is_a_number_or_a_value_error(text):
    for parse in parse_size, parse_quantity:
        with contextlib.suppress(ValueError):
            assert parse(text) >= 0 or text.startswith("-")


@given(st.lists(st.integers(1, 12) | st.none(), max_size=60))
def test_space_hands_out_each_page_once_and_merges_what_returns(requests):
    space, held = FreeList(), []
    space.give(0, 50)
    for pages in requests:
        if pages is None and held:
            space.give(*held.pop(len(held) // 2))
        elif pages and space.fits(pages):
            held += (runs := space.take(pages))
            assert len(pages_of(runs)) == pages
        elif pages:
            assert space.pages < pages
        assert sorted(pages_of([*held, *space])) == list(range(50))
    for run in held:
        space.give(*run)
    assert list(space) == [(0, 50)]


def test_a_copy_never_has_more_runs_than_one_transfer_takes():
    space = FreeList()
    for page in range(0, 4000, 2):
        space.give(page, 1)
    assert (space.fits(limits.COPY_RUNS), space.fits(limits.COPY_RUNS + 1)) == (True, False)


@given(st.integers(0, 6 * PAGE - 1), st.integers(1, 6 * PAGE))
def test_spans_follow_a_copys_runs(offset, size):
    copy, size = Copy(1, 1, ((7, 2), (1, 1), (20, 3))), min(size, 6 * PAGE - offset)
    addresses = [page * PAGE + byte for page in pages_of(copy.runs) for byte in range(PAGE)]
    assert pages_of(copy.spans(offset, size)) == addresses[offset : offset + size]


@given(
    data=st.text("ab", max_size=40).map(str.encode),
    delimiter=st.sampled_from([b"a", b"ab", b"aa", b"aba", b"aaa", b"abab"]),
    window=st.integers(1, 8),
)
def test_records_begin_where_split_says(data, delimiter, window):
    async def pread(size, offset):
        return io.BytesIO(data[offset:]).read(size)

    starts, position = [0], 0
    for record in data.split(delimiter)[:-1]:
        starts.append(position := position + len(record) + len(delimiter))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_FIRST_WINDOW", window)
        for offset in range(len(data) + 1):
            expected = min(start for start in [*starts, len(data)] if start >= offset)
            found = blocking.run(records.next_record(pread, len(data), delimiter, offset))
            assert found == expected


def test_a_grant_in_a_fragmented_arena_fits_the_room_that_the_journal_keeps():
    state = State(StoreSettings())
    membership = Membership(state)
    me = Registration("m", "", "host", "", 0, 1 << 30, 1, Contact("", "", ""))
    member = membership.heartbeat(membership.join(me, rebooted=False).session, 0)
    for page in range(0, member.pages, 2):
        member.free.give(page, 1)
    want = AllocationRequest(1 << 20, limits.PAGE_OF_BLOCKS, False, None, ())
    page = writers.allocate(state, writers.open_lease(state), "/f", None, want).page
    assert len(page.blocks) > 1
    assert len(encode(page.blocks)) < 32 << 10
