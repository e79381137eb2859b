"""The arguments of a backing server."""

import hashlib

from crail_operator.api.names import Manifest
from crail_operator.api.specs import BackingSpec


def arguments(name: str, spec: BackingSpec) -> list[str]:
    typed = [f"--path={spec.path}", f"--url={spec.url}"]
    return [
        # A kubelet would put a variable's value in place of $(NAME), and that may be a credential.
        *(argument.replace("$", "$$") for argument in typed),
        f"--owner={name}-{_target_digest(spec)}",
        "--name=$(POD_NAME)",
        *["--write-back"] * spec.write_back,
        *["--preload"] * spec.preload,
        *([f"--refresh={spec.refresh_seconds}"] if spec.refresh_seconds else []),
    ]


def gives_owner(pod: Manifest, owner: str) -> bool:
    return any(f"--owner={owner}" in each.get("args", ()) for each in pod["spec"]["containers"])


def has_same_target(owner: str, spec: BackingSpec) -> bool:
    """Whether the servers that gave a directory this owner had the spec's path and URL."""
    return owner.endswith(f"-{_target_digest(spec)}")


def _target_digest(spec: BackingSpec) -> str:
    return hashlib.sha256(f"{spec.path}\0{spec.url}".encode()).hexdigest()[:8]
