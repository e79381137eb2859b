"""The answers to the kubelet. One socket serves both its registration and CSI."""

import contextlib
import hashlib
import importlib.metadata
import logging
import queue
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from crail.cli.output import printable
from crail.wire.errors import describe
from crail_csi import DRIVER, protocol, spec, volume
from crail_csi.sandbox import Node
from crail_csi.volume import Volume

log = logging.getLogger(__name__)

_Fields = dict[str, Any] | None
_THREADS = 16
# The kubelet's gRPC client drops a status that outgrows its headers.
_MOST_MESSAGE_LENGTH = 1000


class _Busy(Exception):
    pass


class Plugin:
    """Its methods have the names of the calls, and return the fields of their responses."""

    def __init__(self, node: Node, state: Path, exits: "queue.SimpleQueue[str]") -> None:
        self._node, self._state, self._exits = node, state, exits
        self._volumes: dict[str, Volume] = {}
        self._busy: set[str] = set()
        self._lock = threading.Lock()
        for directory in filter(Path.is_dir, state.iterdir()):
            try:
                adopted = Volume.adopt(node, directory)
                self._volumes[adopted.spec.target] = adopted
            except (FileNotFoundError, LookupError) as error:
                # Its pod has gone, or it was only half published and the kubelet will ask again.
                log.info("dropping %s: %s", directory, describe(error))
                shutil.rmtree(directory)
            except (OSError, ValueError) as error:
                log.warning("cannot take over %s yet: %s", directory, describe(error))

    def GetInfo(self, _: Any) -> _Fields:
        return {"type": "CSIPlugin", "name": DRIVER, "supported_versions": ["1.0.0"]}

    def NotifyRegistrationStatus(self, status: Any) -> None:
        if status.plugin_registered:
            log.info("registered with the kubelet, with %d volumes", len(self._volumes))
        else:
            self._exits.put(f"the kubelet refuses the driver: {status.error}")

    def GetPluginInfo(self, _: Any) -> _Fields:
        return {"name": DRIVER, "vendor_version": importlib.metadata.version("crail-operator")}

    def GetPluginCapabilities(self, _: Any) -> None:
        """There is no controller."""

    def Probe(self, _: Any) -> None:
        """An empty answer means ready."""

    def NodeGetInfo(self, _: Any) -> _Fields:
        return {"node_id": self._node.name}

    def NodeGetCapabilities(self, _: Any) -> None:
        """Nothing is staged, since each pod has a mount of its own."""

    def NodePublishVolume(self, request: Any) -> None:
        target, capability = request.target_path, request.volume_capability
        if capability.HasField("block"):
            raise ValueError("the store is not a block device: use volumeMode Filesystem")
        wanted = spec.parse(
            target,
            {entry.key: entry.value for entry in request.volume_context},
            {entry.key: entry.value for entry in request.secrets},
            request.readonly or capability.access_mode.mode in protocol.READER_ONLY_MODES,
            capability.mount.mount_flags,
        )
        with self._exclusively(target):
            if not (published := self._volumes.get(target)):
                try:
                    self._volumes[target] = Volume(wanted, self._node, self._directory(target))
                except BaseException:
                    volume.discard(target, self._directory(target))
                    raise
                return
            published.update(wanted)
            if problem := published.take_problem():
                raise OSError(problem)

    def NodeUnpublishVolume(self, request: Any) -> None:
        spec.pod_uid(target := request.target_path)
        with self._exclusively(target):
            if published := self._volumes.get(target):
                published.stop()
                del self._volumes[target]
                log.info("%s: unpublished", published.spec.label)
            volume.discard(target, self._directory(target))

    def server(self) -> Any:
        server = grpc.server(ThreadPoolExecutor(_THREADS))
        for service, methods in protocol.SERVICES.items():
            handlers = {name: self._handler(name, *types) for name, types in methods.items()}
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, handlers)]
            )
        return server

    def _handler(self, method: str, request_type: str, response_type: str) -> Any:
        def handle(request: Any, context: Any) -> bytes:
            try:
                fields = getattr(self, method)(request) or {}
            except (_Busy, OSError, LookupError, ValueError) as error:
                message = printable(describe(error))[:_MOST_MESSAGE_LENGTH]
                context.abort(self._status(error, getattr(request, "target_path", "")), message)
            response: bytes = protocol.MESSAGES[response_type](**fields).SerializeToString()
            return response

        parse = protocol.MESSAGES[request_type].FromString
        return grpc.unary_unary_rpc_method_handler(handle, request_deserializer=parse)

    def _status(self, error: Exception, target: str) -> Any:
        if isinstance(error, _Busy):
            return grpc.StatusCode.ABORTED
        # After a status that it takes as final, the kubelet forgets a volume or tries to remove it.
        if target in self._volumes:
            return grpc.StatusCode.UNAVAILABLE
        is_users = isinstance(error, ValueError)
        return grpc.StatusCode.INVALID_ARGUMENT if is_users else grpc.StatusCode.INTERNAL

    def _directory(self, target: str) -> Path:
        return self._state / hashlib.sha256(target.encode()).hexdigest()[:16]

    @contextlib.contextmanager
    def _exclusively(self, target: str) -> Iterator[None]:
        with self._lock:
            if target in self._busy:
                raise _Busy("an earlier call for this volume is still under way")
            self._busy.add(target)
        try:
            yield
        finally:
            self._busy.remove(target)
