"""Keeps credentials out of messages.

Libraries quote whatever they were given: a URL with its password, a signed query, or a whole
header. So a message loses both what looks like a credential and what is known to be one.
"""

import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

from crail.wire.errors import describe

_USER_IN_TEXT = re.compile(r"(?<=://)[^/\s]*@")
_QUERY_IN_TEXT = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")
_SIGNED = re.compile(r"(?i)\b(credential=|signature=|sig=|token=|bearer )[^\s,&'\"]+")
_SECRET_VARIABLE = re.compile(r"(?i)KEY|SECRET|TOKEN|PASS|CREDENTIAL|CONNECTION_STRING")
# Anything shorter would be found in ordinary words.
_SHORTEST = 4
_LONGEST_MESSAGE = 500


class Redactor:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        known = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
        forms = {form.strip() for each in (*secrets, *known) for form in (each, unquote(each))}
        self._secrets = sorted((f for f in forms if len(f) >= _SHORTEST), key=len, reverse=True)

    def describe(self, error: BaseException | str) -> str:
        text = error if isinstance(error, str) else describe(error)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        text = _QUERY_IN_TEXT.sub("", _USER_IN_TEXT.sub("", text))
        text = " ".join(_SIGNED.sub(r"\1***", text).split())
        return text[:_LONGEST_MESSAGE]
