"""The rules for tokens, and the format of the file that CRAIL_TOKEN_FILE names.

    the-token
    accept=another-token    also good, for as long as this line is here
    grace=3600              seconds for which a token stays good after it was replaced
    tls=off                 as --no-tls

Only the first line is needed.
"""

import re
from collections.abc import Hashable
from typing import NamedTuple, Protocol

LEAST_LENGTH = 16
GRACE_SECONDS = 86400
# How many are good at once. A handshake has room for a proof of each.
MOST_TOKENS = 8
MOST_FILE_BYTES = 64 << 10

_SETTING = re.compile(r"([A-Za-z_-]+)\s*=\s*(=*[^=].*)")
# A token may go on in further lines as `base64` wraps it. A comment or a mistyped setting must not
# pass for that, or a server would take up a token that nobody has.
_WRAPPED = re.compile(r"(?!(?:accept|grace|tls)\b)[A-Za-z0-9+/_-]*=*", re.IGNORECASE)


class ChangingToken(Hashable, Protocol):
    def tokens(self) -> tuple[str, ...]:
        """All that are good now, with the one to prefer first."""


# What a process proves: a fixed token, or whichever are good at the time.
Token = str | ChangingToken


class TokenSettings(NamedTuple):
    token: str
    accepted: tuple[str, ...] = ()
    grace: int | None = None
    tls: bool = True

    def text(self) -> str:
        lines = [one_line(self.token), *(f"accept={one_line(each)}" for each in self.accepted)]
        if self.grace is not None:
            lines.append(f"grace={self.grace}")
        if not self.tls:
            lines.append("tls=off")
        return "".join(f"{line}\n" for line in lines)

    def __repr__(self) -> str:
        return f"TokenSettings(grace={self.grace}, tls={self.tls})"


def tokens_of(token: Token) -> tuple[str, ...]:
    return (token,) if isinstance(token, str) else token.tokens()


def one_line(token: str) -> str:
    """Line breaks are no part of a token, since `base64` and its like wrap long ones."""
    return "".join(line.strip() for line in token.splitlines())


def is_short(token: str) -> bool:
    """Whoever has seen one handshake can try guesses at the token, as fast as they can compute."""
    return len(one_line(token)) < LEAST_LENGTH


def check_length(token: str) -> None:
    if is_short(token):
        raise ValueError(
            f"a server that listens beyond loopback needs a token of at least {LEAST_LENGTH}"
            " characters; make one with `openssl rand -hex 32`"
        )


def parse_token_file(text: str) -> TokenSettings:
    """Its errors quote nothing from the file, since any line may be a token."""
    lines = enumerate(map(str.strip, text.removeprefix("\N{BYTE ORDER MARK}").splitlines()), 1)
    found, is_past_token = TokenSettings(""), False
    for number, line in lines:
        if not line:
            continue
        setting = _SETTING.fullmatch(line) if found.token else None
        name, value = (setting[1].lower(), setting[2]) if setting else ("", "")
        is_past_token |= bool(found.token) and not _WRAPPED.fullmatch(line)
        if not is_past_token:
            found = found._replace(token=found.token + line)
        elif name == "accept":
            found = found._replace(accepted=(*found.accepted, value))
        elif name == "grace" and re.fullmatch(r"[0-9]{1,10}", value):
            found = found._replace(grace=int(value))
        elif name == "tls" and value.lower() in ("on", "off"):
            found = found._replace(tls=value.lower() == "on")
        else:
            raise ValueError(f"line {number} is not accept=TOKEN, grace=SECONDS or tls=off")
    if not found.token:
        raise ValueError("it holds no token")
    if len(found.accepted) >= MOST_TOKENS:
        raise ValueError(f"it holds more than {MOST_TOKENS} tokens; remove the oldest")
    return found
