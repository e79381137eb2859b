"""The Degraded condition and the figures in a NameNode's status, from round to round."""

import dataclasses

from crail.wire.status import Status
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, condition
from crail_operator.plan.actions import Notify, SetStatus
from crail_operator.plan.round import plan
from tests.lab.objects import namenode, node
from tests.unit.operator.test_removal import listed
from tests.unit.operator.views import NOW, observed


class Rounds:
    def __init__(self):
        self.status, self.now = {}, NOW

    def after(self, seconds, *datanodes, silent=False, **counts):
        """Runs a round. Returns Degraded's status and reason, and the Events about it."""
        self.now += seconds
        fields = (
            dict.fromkeys(Status._fields, 0)
            | Status._field_defaults
            | {"cluster_id": "c", "datanodes": datanodes}
        )
        stores = (
            {} if silent else {Ref(Kind.NameNode, "default", "demo"): Status(**fields | counts)}
        )
        seen = observed([namenode() | {"status": self.status}], [node("n0")], stores=stores)
        actions = plan(dataclasses.replace(seen, now=self.now))[0].actions
        self.status = next((a.status for a in actions if isinstance(a, SetStatus)), self.status)
        events = [(a.reason, a.warning) for a in actions if isinstance(a, Notify)]
        degraded = condition({"status": self.status}, "Degraded")
        ours = [event for event in events if event[0] in ("Degraded", "Recovered")]
        return degraded["status"], degraded["reason"], ours


def test_degraded_follows_the_blocks_and_holds_through_a_restart():
    rounds, warning = Rounds(), [("Degraded", True)]
    assert rounds.after(0, silent=True) == ("False", "Starting", [])
    assert rounds.after(1, listed(0)) == ("False", "Healthy", [])
    assert rounds.after(1, under_replicated=2) == ("True", "BlocksUnderReplicated", warning)
    assert rounds.after(1, missing=3) == ("True", "BlocksMissing", warning)
    assert rounds.after(9, silent=True) == ("True", "BlocksMissing", [])
    expected = listed(0, "dead")._replace(rejoining=True)
    assert rounds.after(9, expected) == ("True", "BlocksMissing", [])
    assert rounds.status["missingBlocks"] == 3
    assert rounds.after(1, listed(0)) == ("False", "Healthy", [("Recovered", False)])
    failing = listed(0)._replace(disk_fails=True)
    assert rounds.after(9, failing) == ("True", "DiskFailing", warning)


def test_space_counts_what_can_be_used_and_is_not_rewritten_each_round():
    rounds = Rounds()
    others = listed(1, "dead"), listed(2, "draining", used=1 << 20)
    rounds.after(0, listed(0, used=2 << 20), *others)
    first = rounds.status
    assert (first["used"], first["free"]) == ("3Mi", "62Mi")
    rounds.after(1, listed(0, used=4 << 20), *others)
    assert rounds.status is first
    rounds.after(5, listed(0, used=4 << 20), *others)
    assert (rounds.status["used"], rounds.status["free"]) == ("5Mi", "60Mi")
