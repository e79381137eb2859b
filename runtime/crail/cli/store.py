"""Connects commands to the store, and completes its paths in the shell."""

import posixpath
import re
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

import crail
from crail.integrations.urls import is_url, split_url
from crail.wire.addresses import ClusterAddress
from crail.wire.paths import URL_START, normalize

if TYPE_CHECKING:
    from crail.client.admin import Admin

# These are listed so that a new field of `Stat` does not become a `--json` key by accident.
_STAT_KEYS = "id", "size", "is_dir", "mtime", "replication", "expires"
_COMPLETION_SECONDS = 1
# bash inserts a completion unquoted, so `$(...)` in a name would run. Offer only safe names.
_NEEDS_NO_QUOTES = re.compile(r"[\w@%+=.-]+")


def timeout() -> float:
    return float(click.get_current_context().find_root().params["timeout"])


def client(url: str | None = None) -> "crail.Client":
    """Returns a client of the cluster, which is closed when the command ends."""
    from crail.client.settings import resolve

    context = click.get_current_context()
    clients: dict[ClusterAddress, crail.Client] = context.meta.setdefault(__name__, {})
    # There is one client for each cluster, so `is` tells whether two paths are in the same one.
    named = resolve(url, None, None, None, timeout()).address
    address = next(filter(named.overlaps, clients), named)
    if address not in clients:
        clients[address] = context.with_resource(crail.connect(url, timeout=timeout()))
    return clients[address]


def admin() -> "Admin":
    from crail.client.admin import Admin

    return Admin(timeout=timeout())


def locate(argument: str) -> tuple["crail.Client", str]:
    """Returns the client and the normalized path for a bare path or a crail:// URL."""
    url, path = split_url(argument)
    if not is_url(argument) and URL_START.match(argument):
        raise ValueError(f"{argument!r} is a URL that is not in the store; use `crail cp`")
    path = normalize(path)
    return client(url), path


def describe_entry(path: str, stat: "crail.Stat") -> dict[str, Any]:
    """Returns the `--json` form of a file or directory."""
    return {"path": path} | {key: getattr(stat, key) for key in _STAT_KEYS}


class _Path(click.ParamType):  # type: ignore[type-arg]
    name = "path"

    def __init__(self, bare_is_local: bool) -> None:
        self._bare_is_local = bare_is_local

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        # Taken literally, " s3://bucket/key" would go into a new directory called " s3:".
        text: str = value
        if text != (rest := text.lstrip()) and (rest.startswith("/") or URL_START.match(rest)):
            self.fail(f"{text!r} begins with white space; if that is meant, put ./ before it")
        return text

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        # bash splits words at colons, so for crail:///path it passes only ///path.
        if self._bare_is_local and not (is_url(incomplete) or incomplete.startswith("///")):
            return [CompletionItem(incomplete, type="file")]
        try:
            return [CompletionItem(path) for path in _complete_path(incomplete or "/")]
        except (OSError, ValueError):
            return []


PATH = _Path(bare_is_local=False)
PATH_OR_LOCAL = _Path(bare_is_local=True)


def _complete_path(typed: str) -> list[str]:
    url, path = split_url(typed)
    directory, start = posixpath.split(path)
    with crail.connect(url, timeout=_COMPLETION_SECONDS) as fs:
        return [
            typed.removesuffix(start) + name + "/" * stat.is_dir
            for name, stat in fs.scandir(directory or "/")
            if name.startswith(start) and _NEEDS_NO_QUOTES.fullmatch(name)
        ]
