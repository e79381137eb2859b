"""Reading the state of a member's pod."""

from crail_operator.api import names
from crail_operator.api.names import Manifest
from crail_operator.api.objects import annotation, condition, dig, is_deleting, parse_time
from crail_operator.manifests.pods import CONTAINER
from crail_operator.plan.messages import one_line

# If an image is changed and changed back before the kubelet looks, no restart ever comes.
_RESTART_TIMEOUT = 90


def container_status(pod: Manifest | None) -> Manifest | None:
    """The status of the container in which the server runs."""
    statuses = dig(pod, "status", "containerStatuses") or ()
    return next((entry for entry in statuses if entry["name"] == CONTAINER), None)


def is_running(pod: Manifest) -> bool:
    """Whether the server's process is up and has an address."""
    running = dig(container_status(pod), "state", "running") and dig(pod, "status", "podIP")
    return bool(running) and not is_deleting(pod)


def is_ready(pod: Manifest | None) -> bool:
    return condition(pod, "Ready").get("status") == "True"


def current_image(pod: Manifest | None, now: float) -> str:
    """The image that the server was started with, or "" while it has yet to restart with one."""
    replaced, _, since = annotation(pod, names.RESTARTING).partition(" ")
    same_container = replaced == dig(container_status(pod), "containerID")
    if same_container and now - parse_time(since) < _RESTART_TIMEOUT:
        return ""
    return annotation(pod, names.IMAGE)


def describe_failure(pod: Manifest | None) -> str:
    """The last line of a server that has exited, or why the kubelet cannot start it."""
    statuses = dig(pod, "status", "initContainerStatuses") or []
    for status in [*statuses, *(dig(pod, "status", "containerStatuses") or ())]:
        waiting = dig(status, "state", "waiting") or {}
        if waiting.get("message") and waiting.get("reason") != "CrashLoopBackOff":
            return one_line(f"{waiting.get('reason')}: {waiting['message']}")
        ended = dig(status, "lastState" if waiting else "state", "terminated")
        if ended and ended["exitCode"]:
            lines = ended.get("message", "").strip().splitlines()
            if lines and ended.get("reason") != "OOMKilled":
                return one_line(lines[-1].removeprefix("Error: "))
            return f"{ended.get('reason', 'ended')} (exit code {ended['exitCode']})"
    return ""
