"""A change of token or of `tls`, round by round."""

import base64
import dataclasses

import pytest

from crail.wire.status import Status
from crail.wire.tokens import parse_token_file
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, condition, format_time
from crail_operator.api.resource import Resource
from crail_operator.manifests import supporting, tokens
from crail_operator.manifests.merge import merge
from crail_operator.plan.actions import Create, Delete, Patch, SetStatus
from crail_operator.plan.round import plan
from tests.lab.objects import backing, namenode, node, objectserver, stored
from tests.unit.operator.views import NOW, SETTINGS, observed, template

OLD, NEW, DAY = "the-token-until-now", "the-token-from-now-on", 86400
REF = Ref(Kind.NameNode, "default", "demo")


class World:
    """A NameNode and an ObjectServer that run. A round's writes to Secrets and pods are kept."""

    def __init__(self, token=OLD, is_from_release=False):
        self.spec, self.now = {"storage": {}, "tokenSecretRef": {"name": "mine"}}, NOW
        self.answer = Status("c", 1, 0, 0, (), (), ())
        resource = Resource.parse(stored(namenode(**self.spec)))
        secrets = map(stored, supporting.token_secrets(resource, SETTINGS, token))
        self.objects = {Ref.to(each): each for each in secrets}
        self.pods = {}
        for manifest in self.resources():
            self.start(manifest, token if is_from_release else None)
        self.set_token(token)

    def resources(self):
        return [namenode(**self.spec), objectserver(replicas=1)]

    def start(self, manifest, releases_token=None):
        pod = stored((built := template(manifest)).member(0, "n0", len(self.pods)))
        if releases_token:
            pod["spec"]["volumes"].pop()
            salt = releases_token if manifest["kind"] == "NameNode" else ""
            pod["metadata"]["annotations"][names.DIGEST] = built.digest_with(salt)
        pod["spec"]["nodeName"] = "n0"
        pod["status"] = {
            "podIP": "10.0.0.1",
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"name": "crail", "state": {"running": {"startedAt": ""}}}],
        }
        self.pods[pod["metadata"]["name"]] = pod

    def set_token(self, token):
        data = {"CRAIL_TOKEN": base64.b64encode(token.encode()).decode()}
        secret = stored(Kind.Secret.manifest({"name": "mine"}, data=data))
        self.objects[Ref.to(secret)] = secret

    def round(self, accepting=()):
        """Returns the pods that it deleted or changed, and the NameNode's reason."""
        seen = observed(
            self.resources(),
            [node("n0")],
            self.pods.values(),
            supporting=dict(self.objects),
            stores={REF: self.answer},
            accept_pending=frozenset(self.pods[name]["metadata"]["uid"] for name in accepting),
        )
        touched = []
        for action in (a for b in plan(dataclasses.replace(seen, now=self.now)) for a in b.actions):
            match action:
                case Create({"kind": "Secret"} as secret):
                    self.objects[Ref.to(secret)] = stored(secret)
                case Patch({"kind": "Secret"} as secret, changes):
                    self.objects[Ref.to(secret)] = merge(secret, changes)
                case Patch({"kind": "Pod", "metadata": {"name": name}} as pod, changes):
                    self.pods[name] = merge(pod, changes)
                    touched.append(f"{'restart' if 'spec' in changes else 'tell'} {name}")
                case Delete({"kind": "Pod", "metadata": {"name": name}}):
                    touched.append(f"delete {name}")
                case SetStatus({"kind": "NameNode"}, status):
                    self.status = status
        return touched, condition({"status": self.status}, "Ready")["reason"]

    def text(self, name, key):
        return supporting.secret_text(self.objects[Ref(Kind.Secret, "default", name)], key)

    @property
    def tokens(self):
        """The clients' token, and all that the servers accept."""
        file = parse_token_file(self.text("demo-server-tokens", "tokens"))
        return self.text("demo-client", "CRAIL_TOKEN"), {file.token, *file.accepted}


BOTH = "demo-namenode-0", "demo-objectserver-0"
TOLD = [f"tell {name}" for name in BOTH]


def test_a_new_token_does_not_wait_for_a_backing_server_which_takes_no_calls():
    world = World()
    others = world.resources()
    world.resources = lambda: [*others, backing()]
    world.start(backing())
    world.round()
    world.set_token(NEW)
    world.round()
    world.round(BOTH)
    assert world.tokens == (NEW, {OLD, NEW})
    assert "tell demo-backing-0" in world.round()[0]


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_servers_accept_a_token_before_clients_get_it_and_after_they_have_left_it(is_cut_short):
    world = World()
    assert (world.round(), world.round()) == (([], "Ready"),) * 2
    world.set_token(NEW)
    assert (world.round(), world.tokens) == (([], "Updating"), (OLD, {OLD, NEW}))
    assert (world.round(BOTH[:1]), world.tokens) == ((TOLD, "Updating"), (OLD, {OLD, NEW}))
    assert (world.round(BOTH), world.tokens) == (([], "Ready"), (NEW, {OLD, NEW}))
    assert world.status["oldTokenUntil"] == format_time(NOW + DAY)

    world.now += DAY - 1
    assert (world.round(), world.tokens) == ((TOLD, "Ready"), (NEW, {OLD, NEW}))
    if is_cut_short:
        world.spec["tokenGraceSeconds"] = 0
    else:
        world.now += 1
    assert (world.round(), world.tokens) == (([], "Ready"), (NEW, {NEW}))
    assert (world.round(), world.round()) == ((TOLD, "Ready"), ([], "Ready"))
    assert "oldTokenUntil" not in world.status


def test_many_changes_in_one_day_keep_the_latest_tokens():
    world, made = World(), [f"{NEW}-{number}" for number in range(10)]
    for token in made:
        world.now += 1
        world.set_token(token)
        world.round(), world.round(BOTH)
    assert world.tokens == (made[-1], set(made[-7:]))


def test_tls_changes_in_the_pods_that_run():
    world = World()
    world.round()
    world.spec["tls"] = False
    assert (world.round(), world.round()) == (([], "Updating"), (TOLD, "Updating"))
    assert not parse_token_file(world.text("demo-server-tokens", "tokens")).tls
    world.answer = world.answer._replace(without_tls=("the NameNode",))
    assert world.round() == ([], "Ready")


def test_pods_of_the_release_stay_until_a_change_needs_them_replaced():
    world = World(is_from_release=True)
    assert not any(map(tokens.has_token_file, world.pods.values()))
    assert (world.round(), world.round()) == (([], "Ready"),) * 2
    world.set_token(NEW)
    world.round()
    assert world.round() == ([f"delete {name}" for name in BOTH], "Updating")
    assert world.tokens == (OLD, {OLD, NEW})
    for manifest in world.resources():
        world.start(manifest)
    assert (world.round(BOTH)[1], world.tokens[0]) == ("Ready", NEW)


def test_a_short_token_is_not_taken_up():
    world = World()
    world.round()
    world.set_token("fifteen-letters")
    assert (world.round(), world.tokens) == (([], "ShortToken"), (OLD, {OLD}))


def test_a_cluster_of_the_release_with_a_short_token_is_left_alone_until_that_is_mended():
    world = World("short", is_from_release=True)
    world.spec["image"] = "crail:newer"
    world.pods[BOTH[1]]["metadata"]["annotations"][names.IMAGE] = "crail:older"
    assert (world.round(), world.round()) == (([], "ShortToken"),) * 2
    world.set_token(NEW)
    assert (world.round()[0], world.tokens) == (["delete demo-namenode-0"], (NEW, {NEW}))
