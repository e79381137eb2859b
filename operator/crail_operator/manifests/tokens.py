"""The Secret that the members mount, and from which they learn of a new token while they run."""

import base64
import contextlib

from pydantic import BaseModel

from crail.wire.tokens import TokenSettings
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, dig
from crail_operator.api.resource import Resource
from crail_operator.manifests.supporting import secret_text, server_secret_ref

DIRECTORY = "/etc/crail"
VOLUME = "crail-tokens"
_FILE, _STATE = "tokens", "state"


class ServerTokens(BaseModel, frozen=True, hide_input_in_errors=True):
    current: str
    """The token that clients are given."""
    pending: str = ""
    """One that clients will be given as soon as every server accepts it."""
    retired: dict[str, int] = {}
    """Those that are in their grace period, each with the time at which that began."""
    tls: bool = True
    revision: int = 0
    """It rises with each change."""

    @classmethod
    def of(cls, secret: Manifest | None) -> "ServerTokens | None":
        with contextlib.suppress(ValueError):
            return cls.model_validate_json(secret_text(secret, _STATE))
        return None

    @property
    def needs_file(self) -> bool:
        """Whether it says more than CRAIL_TOKEN alone could tell a server."""
        return bool(self.pending or self.retired or not self.tls)

    def secret(self, namenode: Resource) -> Manifest:
        accepted = filter(None, (self.pending, *self.retired))
        # The operator times the grace period, since a server forgets it when it restarts.
        settings = TokenSettings(self.current, tuple(accepted), grace=0, tls=self.tls)
        values = {_FILE: settings.text(), _STATE: self.model_dump_json()}
        data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
        name = server_secret_ref(namenode.ref).name
        return Kind.Secret.manifest(namenode.metadata(name, is_data=True), data=data)


def pod_patch(namenode: Ref, container: str) -> Manifest:
    mounts = {
        "name": container,
        "env": [{"name": "CRAIL_TOKEN_FILE", "value": f"{DIRECTORY}/{_FILE}"}],
        "volumeMounts": [{"name": VOLUME, "mountPath": DIRECTORY, "readOnly": True}],
    }
    # The container waits for the client Secret anyway, and a volume's retries would be slower.
    source = {"secretName": server_secret_ref(namenode).name, "optional": True}
    return {"spec": {"containers": [mounts], "volumes": [{"name": VOLUME, "secret": source}]}}


def has_token_file(pod: Manifest | None) -> bool:
    """A pod that 0.1.0 made has none, and knows only the token that it started with."""
    return any(volume["name"] == VOLUME for volume in dig(pod, "spec", "volumes") or ())
