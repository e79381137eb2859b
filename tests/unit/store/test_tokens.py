"""The token's file: its format, and which tokens are good as it changes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from crail.rpc import tokens
from crail.rpc.security import ServerSecurity
from crail.rpc.tokens import TokenFile
from crail.wire.handshake import proof
from crail.wire.tokens import MOST_TOKENS, TokenSettings, parse_token_file


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("\N{BYTE ORDER MARK} key=value \r\n\r\n", TokenSettings("key=value")),
        ("wrapped+by\nbase==\n", TokenSettings("wrapped+bybase==")),
        ("a\r\nAccept = b=\r\n\r\ngrace=5\r\ntls=OFF", TokenSettings("a", ("b=",), 5, False)),
    ],
)
def test_a_file_is_read_as_people_write_it(text, settings):
    assert parse_token_file(text) == parse_token_file(settings.text()) == settings


@pytest.mark.parametrize(
    "rest",
    [
        *("grace=secret", "tls=secret", "acept=secret", "grace=1\nsecret"),
        *("grace: 0", "grace=", "tls off", "# secret"),
    ],
)
def test_a_bad_line_is_named_but_not_quoted(rest):
    with pytest.raises(ValueError, match=r"^line [23] is not") as error:
        parse_token_file(f"token\n{rest}")
    assert "secret" not in str(error.value)


def test_line_breaks_are_no_part_of_a_token():
    assert proof("wrapped\ntoken", b"", b"") == proof("wrappedtoken", b"", b"")


def test_which_tokens_are_good_as_the_file_changes(tmp_path, monkeypatch):
    def after(seconds, text):
        clock.append(clock[-1] + seconds)
        path.write_text(text)
        return file.tokens()

    clock, path = [0], tmp_path / "token"
    monkeypatch.setattr(tokens, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
    path.write_text("a")
    file = TokenFile(str(path))
    assert after(0, "b\ngrace=10") == ("b", "a")
    assert after(9, "c\ngrace=10") == ("c", "b", "a")
    assert after(1, "") == ("c", "b")
    assert after(0, "c\naccept=d\ngrace=99") == ("c", "d", "b")
    assert after(0, "c") == ("c", "b")
    assert after(0, "d\naccept=c\ngrace=0") == ("d", "c")
    assert [len(after(0, f"token{n}")) for n in range(20)][-1] == MOST_TOKENS


def test_a_pipe_is_read_once_and_a_missing_file_is_named(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"piped\n")
    os.close(writer)
    file = TokenFile(f"/dev/fd/{reader}")
    os.close(reader)
    assert file.tokens() == ("piped",)
    with pytest.raises(PermissionError, match=r"CRAIL_TOKEN_FILE, .*/none: No such file"):
        TokenFile.at(str(tmp_path / "none"))


def test_threads_that_first_need_a_certificate_together_get_the_same():
    def certificate(_):
        together.wait(60)
        return security.certificate

    security, together = ServerSecurity("token"), threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(certificate, range(8)))) == 1
