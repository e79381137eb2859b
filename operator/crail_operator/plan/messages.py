"""Wording that several passes put into conditions."""

import re

from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref, controller_uid, is_deleting

# Every release refuses a handshake in these words. They are all that an older server can tell us.
_PROTOCOL_MISMATCH = re.compile(r"the client speaks protocol \d+ and the server \d+")


def protocol_mismatch(error: str) -> str:
    """The part of an error message that names two protocol versions, or "" if there is none."""
    found = _PROTOCOL_MISMATCH.search(error)
    return found[0] if found else ""


def describe_name_conflict(manifest: Manifest) -> str:
    """What to say of an object that has a name we need, but belongs to someone else."""
    if controller_uid(manifest) or is_deleting(manifest):
        return f"waiting for {Ref.to(manifest)}, which an earlier or other owner made, to go"
    return f"{Ref.to(manifest)} exists and is not this resource's: give the resource another name"


def one_line(text: str, limit: int = 400) -> str:
    """Makes another program's output fit for a condition: printable, short and on one line."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if len(line) <= limit else f"{line[: limit - 3]}..."
