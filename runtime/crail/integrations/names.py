"""The base of the fsspec file system, which knows its paths and URLs."""

import os
import posixpath
from collections.abc import Iterable
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from crail import Client
from crail.integrations.urls import (
    FilePath,
    expand_ipv6,
    parse_file_path,
    require_cluster,
    top_directory,
)
from crail.wire.addresses import SCHEME


class UrlFileSystem(AbstractFileSystem):  # type: ignore[misc]
    protocol = "crail"
    root_marker = "/"

    def __init__(
        self, client: Client, url_was_given: bool, /, top: str | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._client = client
        self._host = expand_ipv6(client.url).removeprefix(SCHEME)
        self._url_was_given = url_was_given
        # fsspec also calls `_strip_protocol` on the class, where the cluster is unknown. On an
        # instance it must refuse the URLs of other clusters as well.
        self._strip_protocol = self._checked_name  # type: ignore[method-assign]
        if top is not None:
            self._require_top(top)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if is_several(path):
            return [cls._strip_protocol(each) for each in path]
        return str(parse_file_path(stringify_path(path)))

    @classmethod
    def _parent(cls, path: Any) -> str:
        parsed = parse_file_path(stringify_path(path))
        return parsed.name_of(posixpath.dirname(parsed.path))

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, str]:
        if top := top_directory(path):
            return {"top": top}
        host = parse_file_path(path).host
        return {"url": SCHEME + host} if host else {}

    def unstrip_protocol(self, name: str) -> str:
        parsed = self._parse(name)
        return SCHEME + (self._host if parsed.host or self._url_was_given else "") + parsed.path

    def _checked_name(self, path: Any) -> Any:
        if is_several(path):
            return [self._checked_name(each) for each in path]
        return str(self._parse(path))

    def _parse(self, path: Any) -> FilePath:
        parsed = parse_file_path(text := stringify_path(path))
        if parsed.host not in ("", self._host):
            require_cluster(SCHEME + str(parsed), self._client.url)
        if top := top_directory(text):
            self._require_top(top)
        return parsed

    def _path(self, path: Any) -> str:
        """The path within the store, as the client takes it."""
        return self._parse(path).path

    def _require_top(self, name: str) -> None:
        """`crail://dir/file` is a path only if `/dir` exists. Else a host may lack its port."""
        if not self._client.exists(f"/{name}"):
            raise ValueError(
                f"crail://{name} names neither a cluster nor anything in this one's root; write "
                f"crail:///{name} for a path, or crail://HOST:PORT/path to name a cluster"
            )


def is_several(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)
