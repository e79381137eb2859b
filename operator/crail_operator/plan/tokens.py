"""Changes a cluster's token without an outage.

1. The new token is *pending*: the servers' Secret lists it, and the operator tries it on each.
2. Once all accept it, it is *current*, and goes into the client Secret.
3. The old one is *retired*: the servers accept it until the grace period is over.

The servers' Secret holds that state, so the operator may die at any step.
"""

from typing import NamedTuple

from crail.wire.tokens import LEAST_LENGTH, MOST_TOKENS, is_short
from crail_operator.api import names
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, is_deleting
from crail_operator.api.resource import component_of
from crail_operator.api.specs import NameNodeSpec
from crail_operator.manifests.tokens import ServerTokens, has_token_file
from crail_operator.plan.actions import Blocker
from crail_operator.plan.cluster import current_token, server_tokens
from crail_operator.plan.observed import Observed
from crail_operator.plan.pods import is_ready, is_running

# The file has room for a current and a pending token besides these.
_MOST_RETIRED = MOST_TOKENS - 2

SHORT_TOKEN = Blocker(
    "ShortToken",
    f"the token has fewer than {LEAST_LENGTH} characters, which servers refuse: put a longer one,"
    " such as `openssl rand -hex 32` makes, into the Secret that tokenSecretRef names",
)


class TokenPlan(NamedTuple):
    tokens: ServerTokens
    blocker: Blocker | None


def plan_tokens(namenode: Ref, spec: NameNodeSpec, wanted: str, observed: Observed) -> TokenPlan:
    """`wanted` must be long enough."""
    current, blocker = current_token(namenode, observed) or wanted, None
    before = server_tokens(namenode, observed)
    replaced = {current, before.current if before else current}
    if is_short(current):
        current = wanted  # No server could accept both, so there is no gentle way.
    elif wanted != current:
        is_offered = before is not None and before.pending == wanted
        pods = observed.pods_in(namenode, observed.resources_of(namenode))
        if unaware := [pod for pod in pods if _must_wait_for(pod, is_offered, observed)]:
            name = unaware[0]["metadata"]["name"]
            blocker = Blocker("Updating", f"clients get the new token once {name} accepts it")
        else:
            current = wanted

    retired = dict.fromkeys(sorted(replaced), int(observed.now)) | (
        before.retired if before else {}
    )
    lasting = [
        (token, since)
        for token, since in sorted(retired.items(), key=lambda item: -item[1])
        if token != current
        and not is_short(token)
        and observed.now < since + spec.token_grace_seconds
    ]
    tokens = ServerTokens(
        current=current,
        pending="" if wanted == current else wanted,
        retired=dict(lasting[:_MOST_RETIRED]),
        tls=spec.tls,
        revision=before.revision if before else 0,
    )
    if before is not None and tokens != before:
        tokens = tokens.model_copy(update={"revision": before.revision + 1})
    return TokenPlan(tokens, blocker)


def _must_wait_for(pod: Manifest, is_offered: bool, observed: Observed) -> bool:
    if is_deleting(pod) or not is_running(pod):
        return False
    if not has_token_file(pod):
        return not observed.node_is_lost(pod["spec"].get("nodeName", ""))
    if pod["metadata"]["labels"][names.COMPONENT] == component_of(Kind.Backing):
        return False  # It takes no calls, so it has nothing to accept.
    return is_ready(pod) and not (is_offered and pod["metadata"]["uid"] in observed.accept_pending)
