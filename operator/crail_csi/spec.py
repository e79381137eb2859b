"""What a pod asks for. All that its author can write is checked here, and the rest is dropped."""

import re
from collections.abc import Iterable, Mapping

from pydantic import BaseModel, Field

from crail.wire import paths, tokens
from crail.wire.addresses import parse_url
from crail.wire.errors import describe

_POD = "csi.storage.k8s.io/pod."
_KUBERNETES_ATTRIBUTES = ("csi.storage.k8s.io/", "storage.kubernetes.io/")
_TARGET = re.compile(r"/.*/([0-9a-f-]{32,36})/volumes/kubernetes\.io~csi/\w[\w.-]*/mount")
_NAMESPACE = re.compile(r"[a-z0-9-]{1,63}")
# Every mount has nosuid and nodev, and none keeps access times.
_MOUNT_OPTIONS = ("ro", "rw", "noexec", "nosuid", "nodev", "noatime", "relatime")
_MOST_URL_LENGTH = 4096


class VolumeSpec(BaseModel, frozen=True, hide_input_in_errors=True):
    """The next version of the plugin reads this back, so a new field needs a default."""

    target: str
    namespace: str
    pod: str
    path: str
    url: str
    read_only: bool
    no_exec: bool
    token: str = Field("", repr=False, exclude=True)

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.pod}, volume {self.target.split('/')[-2]}"


def pod_uid(target: str) -> str:
    """The kubelet chooses the target, so this does not rest on an attribute."""
    if not (match := _TARGET.fullmatch(target)) or "/../" in target:
        raise ValueError(f"{target!r} is not where a kubelet keeps a pod's volume")
    return match[1]


def parse(
    target: str,
    attributes: Mapping[str, str],
    secret: Mapping[str, str],
    read_only: bool = False,
    mount_options: Iterable[str] = (),
) -> VolumeSpec:
    """Raises ValueError, with words for the pod's Events that quote nothing from the Secret."""
    pod_uid(target)
    if not _NAMESPACE.fullmatch(namespace := attributes.get(f"{_POD}namespace", "")):
        raise ValueError("the kubelet named no pod: the CSIDriver needs podInfoOnMount")
    for key in attributes:
        if key != "path" and not key.startswith(_KUBERNETES_ATTRIBUTES):
            hint = "; readOnly goes beside them" if "read" in key.lower() else ""
            raise ValueError(f"volumeAttributes takes only path, not {key[:80]!r}{hint}")
    options = {option.strip() for listed in mount_options for option in listed.split(",")}
    if unknown := sorted(options.difference(_MOUNT_OPTIONS, [""])):
        raise ValueError(f"mountOptions takes ro and noexec, not {unknown[0][:80]!r}")
    url, token = _credentials(secret)
    return VolumeSpec(
        target=target,
        namespace=namespace,
        pod=attributes.get(f"{_POD}name", ""),
        path=_path(attributes.get("path", "/")),
        url=url,
        read_only=read_only or "ro" in options,
        no_exec="noexec" in options,
        token=token,
    )


def _path(text: str) -> str:
    try:
        path = paths.normalize(text.strip())
        paths.names_of(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"volumeAttributes.path: {describe(error)}") from None
    return path


def _credentials(secret: Mapping[str, str]) -> tuple[str, str]:
    remedy = "name a cluster's Secret, such as demo-client, in nodePublishSecretRef"
    if not secret:
        raise ValueError(f"the volume has no Secret, or an empty one: {remedy}")
    values = []
    for key in "CRAIL_URL", "CRAIL_TOKEN":
        values.append(secret.get(key, "").replace("\N{BYTE ORDER MARK}", "").strip())
        if not values[-1]:
            raise ValueError(f"the volume's Secret has no {key}: {remedy}")
    # On one line, a token cannot carry the settings that may follow it in a token's file.
    url, token = values[0], tokens.one_line(values[1])
    if "\0" in token or len(token.encode()) > tokens.MOST_FILE_BYTES:
        raise ValueError(f"the Secret's CRAIL_TOKEN is too long or is not plain text: {remedy}")
    try:
        if len(url) <= _MOST_URL_LENGTH:
            return parse_url(url).url, token
    except ValueError:
        pass
    raise ValueError("the Secret's CRAIL_URL is not a cluster's URL: write crail://HOST:PORT")
