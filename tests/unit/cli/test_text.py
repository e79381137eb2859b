import json
import logging
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crail.cli.logs import OneLine
from crail.cli.options import Size
from crail.cli.output import printable
from crail.integrations.urls import split_url


@given(st.text(st.characters()))
def test_any_text_is_shown_on_one_line(text):
    shown = printable(f"<{text}>")
    assert len(shown.splitlines()) == 1
    assert not any(byte < 32 for byte in shown.encode())


@pytest.mark.parametrize("name", ["naïve", "全角\u3000空白", "می\u200cشود", "👩\u200d🔬", "[b]\\"])
def test_ordinary_names_are_left_alone(name):
    assert printable(name) == name


@pytest.mark.parametrize(
    ("text", "size"),
    [("4Gi", 4 << 30), ("4GiB", 4 << 30), ("4g", 4 * 10**9), ("1.5Gi", 3 << 29), ("4096", 4096)],
)
def test_sizes(text, size):
    assert Size(1).convert(text, None, None) == size


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("crail://", (None, "/")),
        ("crail:///a%20#b?c\n", (None, "/a%20#b?c\n")),
        ("crail:file", (None, "crail:file")),
        ("crail://host:1", ("crail://host:1", "/")),
        ("crail://[::1]:9061/a/", ("crail://[::1]:9061", "/a/")),
        ("crail://default/a", ("crail://default:9060", "/a")),
    ],
)
def test_urls(text, expected, monkeypatch):
    monkeypatch.setenv("CRAIL_URL", "crail://default/")
    assert split_url(text) == expected


@pytest.mark.parametrize("text", ["crail://dir/file", "crail://data.csv", "crail://[::1]/a"])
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
    line = OneLine(token, as_json).format(record)
    assert line.isprintable()
    assert (line.count("[token]"), "cret" in line, "ValueError" in line) == (3, False, True)
    if as_json:
        assert json.loads(line)["message"] == "got [token]\n'[token]'"
