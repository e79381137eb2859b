"""`crail://` paths for universal_pathlib, which finds this class by an entry point."""

import fsspec
from upath import UPath

from crail.integrations.urls import expand_ipv6, parse_file_path

# universal_pathlib parses paths by our rules only if fsspec has loaded the file system already.
fsspec.get_filesystem_class("crail")


class CrailPath(UPath):  # type: ignore[misc]
    __slots__ = ()

    def is_absolute(self) -> bool:
        return str(self).startswith("crail:")

    def __str__(self) -> str:
        """It names the cluster also where only the options do, as after joining with "/file"."""
        text, url = super().__str__(), self.storage_options.get("url")
        if url and text.startswith("crail:///"):
            return expand_ipv6(url) + parse_file_path(text).path
        return str(text)
