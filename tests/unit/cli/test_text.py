import json
import logging
import sys
from pathlib import Path

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crail.cli.logs import OneLineFormatter
from crail.cli.options import Host, HostAndPort, Label, LocalPath, Seconds, Size, Word
from crail.cli.output import printable
from crail.integrations.urls import split_url
from crail.wire.addresses import Address


@given(st.text(st.characters()))
def test_any_text_is_shown_on_one_line(text):
    shown = printable(f"<{text}>")
    assert len(shown.splitlines()) == 1
    assert not any(byte < 32 for byte in shown.encode())


@pytest.mark.parametrize("name", ["naïve", "全角\u3000空白", "می\u200cشود", "👩\u200d🔬", "[b]\\"])
def test_ordinary_names_are_left_alone(name):
    assert printable(name) == name


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (HostAndPort(9061), "10.0.0.5", Address("10.0.0.5", 9061)),
        (HostAndPort(9061), "::1", Address("::1", 9061)),
        (HostAndPort(), ":0", Address("", 0)),
        (Host(), "[::1]", "::1"),
        (Label(), "node1\r\n", "node1"),
        (Seconds(), "0.5", 0.5),
        (Size(1), " 10G", 10**10),
        (Word("store", "bucket"), "Store ", "store"),
        (LocalPath(), "new journal/", Path("new journal")),
    ],
)
def test_options_as_people_type_them(kind, text, value):
    assert kind.convert(text, None, None) == value


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        (Size(1 << 20), "1m", "is 1,000,000 bytes, which is not from 1Mi"),
        (Size(1, multiple_of=4096), "1m", "not a multiple of 4Ki; try Ki or Mi"),
        (HostAndPort(9060), "9060", "write HOST:PORT"),
        (HostAndPort(9060), "", "write HOST:PORT"),
        (HostAndPort(9060), "[1.2.3.4]:1", "write HOST:PORT"),
        (HostAndPort(), "127.0.0.1", "has no port"),
        (Host(), "host:9061", "give the host alone"),
        (Label(), "x" * 254, "up to 253 printable"),
        (Label(), "a\nb", "up to 253 printable"),
        (LocalPath(), "", "is empty"),
        (LocalPath(), "/var/journal ", "ends with white space"),
        (LocalPath(), "S3://bucket/journal", "is a URL"),
        (LocalPath(), "~/journal", "did not expand"),
        (Seconds(), "1h", "not a number of seconds"),
        *((Seconds(), text, "is not from 0.001") for text in ("nan", "inf", "0")),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(kind, text, cause):
    with pytest.raises(click.BadParameter, match=cause):
        kind.convert(text, None, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("crail://", (None, "/")),
        ("crail:///a%20#b?c\n", (None, "/a%20#b?c\n")),
        ("crail:file", (None, "crail:file")),
        ("crail://host:1", ("crail://host:1", "/")),
        ("crail://[::1]:9061/a/", ("crail://[::1]:9061", "/a/")),
        ("crail://[::1]/a", ("crail://[::1]:9060", "/a")),
        ("crail://[0:0:0:0:0:0:0:1]:1", ("crail://[::1]:1", "/")),
        ("crail://DEFAULT/a", ("crail://default:9060", "/a")),
    ],
)
def test_urls(text, expected, monkeypatch):
    monkeypatch.setenv("CRAIL_URL", "crail://default/")
    assert split_url(text) == expected


@pytest.mark.parametrize("text", ["crail://dir/file", "crail://data.csv", "crail://[1]/a"])
def test_a_host_without_a_port_is_taken_for_a_missing_slash(text):
    with pytest.raises(ValueError, match="two slashes"):
        split_url(text)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_traceback_is_one_line_without_the_token(as_json):
    token = "sé\\cret-" + "word"
    try:
        raise ValueError(token.encode())
    except ValueError:
        record = logging.LogRecord("x", 40, "", 0, "got %s\n%r", (token, token), sys.exc_info())
    line = OneLineFormatter(lambda: [token], as_json).format(record)
    assert line.isprintable()
    assert (line.count("[token]"), "cret" in line, "ValueError" in line) == (3, False, True)
    if as_json:
        assert json.loads(line)["message"] == "got [token]\n'[token]'"


def test_a_short_token_is_redacted_without_garbling_words():
    record = logging.LogRecord("x", 40, "", 0, "the device of dev.invalid sent b'dev'", (), None)
    line = OneLineFormatter(lambda: ["dev"], False).format(record)
    assert line.endswith("the device of [token].invalid sent b'[token]'")
