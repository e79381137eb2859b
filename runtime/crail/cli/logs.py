"""The servers' logs: one line an event, as text or JSON, and never with the token."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from crail.cli.output import printable

# A shorter token could match inside ordinary words, so it is redacted only where it is one itself.
_MIN_LENGTH_INSIDE_WORDS = 6


class OneLineFormatter(logging.Formatter):
    def __init__(self, tokens: Callable[[], Iterable[str]], as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._tokens = tokens

    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": self._redact(record.getMessage()),
        }
        if record.exc_info:
            event["exception"] = self._redact(self.formatException(record.exc_info))
        if self._as_json:
            return json.dumps(event)
        del event["logger"]
        return printable(" ".join(event.values()))

    def _redact(self, text: str) -> str:
        for token in self._tokens():
            for secret in token, repr(token)[1:-1], repr(token.encode(errors="replace"))[2:-1]:
                if len(token) >= _MIN_LENGTH_INSIDE_WORDS:
                    text = text.replace(secret, "[token]")
                elif token:
                    text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "[token]", text)
        return text


def configure(tokens: Callable[[], Iterable[str]] = tuple) -> None:
    """Sends every event to standard error, warnings and uncaught exceptions included."""
    style = os.environ.get("CRAIL_LOG_FORMAT", "").strip().lower() or "text"
    if style not in ("text", "json"):
        raise ValueError(f"CRAIL_LOG_FORMAT is text or json, not {style!r}")
    handler = logging.StreamHandler()
    handler.setFormatter(OneLineFormatter(tokens, style == "json"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda _kind, error, _traceback: _log_uncaught(error)
    threading.excepthook = lambda event: _log_uncaught(event.exc_value)
    sys.unraisablehook = lambda event: _log_uncaught(event.exc_value)


def _log_uncaught(error: BaseException | None) -> None:
    logging.getLogger("crail").critical("uncaught %r", error, exc_info=error)
