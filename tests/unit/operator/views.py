"""Inputs for the pure parts of the operator."""

from crail_operator.api.objects import Ref
from crail_operator.api.resource import InstallSettings, Resource
from crail_operator.api.specs import CrailNodeSpec
from crail_operator.manifests.pods import PodTemplate
from crail_operator.plan.actions import Create
from crail_operator.plan.admission import Admission
from crail_operator.plan.observed import Observed
from crail_operator.plan.round import plan
from crail_operator.ras.info import NodeInfo, PodInfo
from crail_operator.ras.nodes import RasNodes
from tests.lab.objects import ZONE, stored

SETTINGS = InstallSettings(image="crail-operator:test")
NOW = 1_800_000_000


def account(nodes, pods=(), **specs):
    specs = {name: CrailNodeSpec(**spec) for name, spec in specs.items()}
    return RasNodes(map(NodeInfo.of, nodes), map(PodInfo.of, pods), specs, ZONE)


def template(manifest):
    return PodTemplate(Resource.parse(stored(manifest)), SETTINGS)


class AllAdmitted(dict):
    """Every dry run has passed, and added nothing to its pod."""

    def get(self, key):
        return Admission(NOW, {"spec": {}})


def observed(resources, nodes, pods=(), **more):
    return Observed(
        SETTINGS,
        NOW,
        resources={Ref.to(manifest): manifest for manifest in map(stored, resources)},
        nodes={info.name: info for info in map(NodeInfo.of, nodes)},
        pods=[PodInfo.of(stored(manifest)) for manifest in pods],
        **{"admissions": AllAdmitted()} | more,
    )


def new_pods(seen):
    created = (a.manifest for batch in plan(seen) for a in batch.actions if isinstance(a, Create))
    return [each for each in created if each["kind"] == "Pod" and PodInfo.of(each).member]
