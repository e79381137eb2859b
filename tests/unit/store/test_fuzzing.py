"""Damaged input gives a parser's own error or a usable value, and never another exception."""

import contextlib
import json
import random

import pytest

from crail.client.core.splits.epochs import Progress
from crail.integrations.urls import parse_file_path
from crail.namenode.log.watermark import NAME, Watermark, read_watermark
from crail.wire import limits
from crail.wire.addresses import parse_url
from crail.wire.errors import ProtocolError
from crail.wire.framing import decode, encode
from crail.wire.leadership import NameNode, Record
from crail.wire.requests import decode_request
from crail.wire.tokens import parse_token_file

ROUNDS = 2000
PIECES = [*' \t\r\n\0\x85\ufeff\udce9é²/.,:=[]%#"-09', "::", "://", "crail://", "accept=", "9" * 70]
VALUES = [None, True, -1, 0, 1 << 70, 0.5, "", "a", "ff", [], [[]], [[1, 2]], ["a"], {}, [{}]]


def edits(original, pieces):
    """Yields `original`, which is text or bytes, with a few parts cut, repeated or put in."""
    rng = random.Random(0)
    for _ in range(ROUNDS):
        edited = original
        for _ in range(rng.randint(1, 3)):
            at, other = rng.choices(range(min(len(edited), 200) + 1), k=2)
            new = rng.choice([edited[:0], edited[other : other + 8], *rng.choices(pieces, k=3)])
            edited = edited[:at] + new + edited[at + rng.choice([0, 1, 1, 5]) :]
        yield edited


def with_other_values(value):
    """Yields `value` with each of its parts, at any depth, left out or replaced."""
    yield from VALUES
    if isinstance(value, list):
        for at, part in enumerate(value):
            yield value[:at] + value[at + 1 :]
            yield from ([*value[:at], new, *value[at + 1 :]] for new in with_other_values(part))
    elif isinstance(value, dict):
        for key, part in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: new} for new in with_other_values(part))


def accepted(parse, inputs, refusal=ValueError):
    """Returns each input that is not refused, with its value. Some must be, and some not."""
    inputs, found = list(inputs), []
    for each in inputs:
        with contextlib.suppress(refusal):
            found.append((each, parse(each)))
    assert 0 < len(found) < len(inputs)
    return found


def test_a_token_file_is_written_back_as_it_was_read():
    original = "first-half\nsecond+half==\naccept=older\ngrace=60\ntls=off\n"
    for _, settings in accepted(parse_token_file, edits(original, PIECES)):
        assert parse_token_file(settings.text()) == settings


def test_a_clusters_url_has_one_spelling():
    for _, address in accepted(parse_url, edits("crail://Host:1, [::1%eth0]:2,c/", PIECES)):
        assert parse_url(address.url) == address


@pytest.mark.parametrize("original", ["crail://a:1,[::1]:2/dir/file", "crail:///dir/../file"])
def test_a_files_url_names_the_same_file_once_fsspec_has_stripped_it(original):
    for _, path in accepted(parse_file_path, edits(original, PIECES)):
        assert parse_file_path(str(path)) == path


def test_an_arbiters_record_names_a_leader_that_is_a_member():
    members = NameNode("a", "first", "a:1"), NameNode("b", "second", "b:1")
    original = Record("cluster", 7, 3, "a", ("a", "b"), members).to_json()
    texts = [*edits(original, PIECES), *map(json.dumps, with_other_values(json.loads(original)))]
    for _, record in accepted(Record.from_json, [*texts, "[" * 60_000]):
        assert Record.from_json(record.to_json()) == record
        assert not record.leader or record.member(record.leader).id in record.in_sync


def test_a_loaders_state_is_saved_as_it_was_loaded():
    original = Progress("set", 2, 5, "digest", bytearray(b"\x05"), {1: 30}).to_state()
    states = with_other_values(original)
    for _, progress in accepted(lambda state: Progress.from_state("set", state), states):
        saved = progress.to_state()
        assert Progress.from_state("set", saved).to_state() == saved


@pytest.mark.parametrize("size", [10, limits.REQUEST_ITEMS], ids=["small", "counted first"])
def test_a_request_is_decoded_as_msgpack_decodes_it(size):
    original = encode(("put", ("/é" * 20, (None, 2, 0.5), tuple(range(-8, 300, 9)), bytes(size))))
    pieces = [bytes([first]) for first in range(256)]
    for data, request in accepted(decode_request, edits(original, pieces), ProtocolError):
        assert encode(request) == encode(decode(data))


def test_a_damaged_watermark_counts_as_none(tmp_path):
    mark = Watermark(3, 4096, "c" * 32, "boot")
    for at in range(len(packed := mark.pack())):
        for damaged in packed[:at], packed[:at] + bytes([packed[at] ^ 1]) + packed[at + 1 :]:
            (tmp_path / NAME).write_bytes(damaged)
            assert read_watermark(tmp_path) is None
    (tmp_path / NAME).write_bytes(packed)
    assert read_watermark(tmp_path) == mark
