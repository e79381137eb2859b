"""The `crail-operator` command."""

import asyncio
import logging
import os
import socket
import threading
import time
from typing import Any

import click

from crail.cli import logs
from crail_operator.api.names import GROUP, OPERATOR, Kind
from crail_operator.api.resource import InstallSettings

try:
    import kopf
    import prometheus_client

    from crail_operator.kube.client import Kube, KubeError
    from crail_operator.kube.lease import Lease
    from crail_operator.reconcile.loop import Reconciler
    from crail_operator.reconcile.observe import WATCHED
except ModuleNotFoundError as missing:
    remedy = "install crail-operator with its extra `operator`"
    raise SystemExit(f"Error: the operator needs {missing.name}: {remedy}") from None


@click.command(context_settings={"show_default": True})
@click.option("--image", required=True, help="The servers' image, unless a spec names another.")
@click.option(
    "--image-pull-policy",
    type=click.Choice(["Always", "IfNotPresent", "Never"]),
    default=InstallSettings.image_pull_policy,
)
@click.option("--image-pull-secret", "image_pull_secrets", multiple=True, help="May be repeated.")
@click.option("--priority-class", default="", help="The members' PriorityClass.")
@click.option(
    "--namespace", default=InstallSettings.namespace, help="Where it runs and keeps its Lease."
)
@click.option(
    "--watch-namespace", "watch_namespaces", multiple=True, help="May be repeated; by default all."
)
@click.option(
    "--rack-label", default=InstallSettings.rack_label, help="The Node label that names a rack."
)
@click.option("--cluster-domain", default=InstallSettings.cluster_domain)
@click.option(
    "--dead-node-grace",
    type=click.FloatRange(min=0),
    default=InstallSettings.dead_node_grace,
    help="Seconds before the members of a dead node are replaced.",
)
@click.option("--health-port", type=click.IntRange(1, 65535), default=8080, help="For /healthz.")
@click.option("--metrics-port", type=click.IntRange(1, 65535), default=9090, help="For /metrics.")
@click.option("--bind", default="127.0.0.1", help="The address of those two ports.")
@click.option(
    "--stall-limit",
    type=click.FloatRange(min=1),
    default=120,
    help="Seconds without a round after which /healthz fails.",
)
@click.option("--log-level", type=click.Choice(["debug", "info", "warning"]), default="info")
def main(
    health_port: int, metrics_port: int, bind: str, stall_limit: float, log_level: str, **given: Any
) -> None:
    """Run Crail clusters on the Kubernetes cluster of this pod, or of the kubeconfig."""
    settings = InstallSettings(**given)
    # kopf reads POD_ID too, and without it fails for a user that has no passwd entry.
    identity = os.environ.setdefault("POD_ID", f"{socket.gethostname()}-{os.getpid()}")
    try:
        logs.configure()  # There is nothing to redact: the operator logs no token.
        logging.getLogger().setLevel(logging.WARNING)
        logging.getLogger("crail_operator").setLevel(log_level.upper())
        kube = Kube()
        _require_crds(kube)
        prometheus_client.start_http_server(metrics_port, bind)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None

    lease = Lease(kube, settings.namespace, identity)
    reconciler = Reconciler(kube, lease, settings, identity)
    kopf.run(
        registry=_handlers(reconciler, lease, stall_limit),
        settings=_kopf_settings(),
        clusterwide=True,  # Accounting needs every pod, whichever namespaces are served.
        standalone=True,
        liveness_endpoint=f"http://{f'[{bind}]' if ':' in bind else bind}:{health_port}/healthz",
    )


def _require_crds(kube: Kube) -> None:
    for kind in WATCHED:
        try:
            if kind.api_version.startswith(GROUP):
                next(kube.pages(kind))
        except KubeError as error:
            if error.status == 404:
                raise KubeError(
                    f"the CRD of {kind.name} is missing: kubectl apply -f crds/"
                ) from None
            raise


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = 500
    # kopf keeps a task and a copy of each object for this long after an event, which costs memory.
    settings.queueing.idle_timeout = 0.1
    settings.persistence.progress_storage = kopf.AnnotationsProgressStorage(prefix=GROUP)
    settings.persistence.diffbase_storage = kopf.AnnotationsDiffBaseStorage(prefix=GROUP)
    return settings


def _handlers(reconciler: Reconciler, lease: Lease, stall_limit: float) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    stop_rounds, stop_lease = threading.Event(), threading.Event()
    rounds = threading.Thread(target=reconciler.run, args=[stop_rounds], daemon=True)
    renewals = threading.Thread(target=lease.keep, args=[stop_lease], daemon=True)

    def watch(kind: Kind) -> None:
        group, _, version = kind.api_version.rpartition("/")

        @kopf.on.event(group, version, kind.plural, id=kind.plural, registry=registry)
        async def on_event(event: kopf.RawEvent, **_: Any) -> None:
            reconciler.cache.on_event(kind, event["type"], dict(event["object"]))

    for kind in WATCHED:
        watch(kind)

    @kopf.on.login(registry=registry)
    def login(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_via_client(**arguments)

    @kopf.on.startup(registry=registry)
    async def start(**_: Any) -> None:
        renewals.start()
        rounds.start()

    @kopf.on.probe(id=OPERATOR, errors=kopf.ErrorsMode.PERMANENT, registry=registry)
    async def probe(**_: Any) -> str:
        idle = time.monotonic() - reconciler.last_progress
        if idle > stall_limit or not renewals.is_alive():
            raise kopf.PermanentError(f"rounds have stopped; the last was {idle:.0f} s ago")
        return "leading" if lease.held else "standing by"

    @kopf.on.cleanup(registry=registry)
    async def finish(**_: Any) -> None:
        stop_rounds.set()
        await asyncio.to_thread(rounds.join, 10)
        if not rounds.is_alive():  # A round that is still running must keep the Lease.
            stop_lease.set()
            await asyncio.to_thread(renewals.join, 5)

    return registry
