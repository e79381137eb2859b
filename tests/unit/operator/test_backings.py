"""The Backing resource, round by round."""

import dataclasses

import pytest

from crail.wire.status import BackingStatus, Status
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, condition, format_time
from crail_operator.manifests.pods import main_container
from crail_operator.plan.actions import Create, Delete, Detach, SetStatus
from crail_operator.plan.round import plan
from crail_operator.ras.info import PodInfo
from tests.lab.objects import VF, backing, namenode, node, stored
from tests.unit.operator.views import NOW, observed, template

CLUSTER = Ref(Kind.NameNode, "default", "demo")
KEYS = {"secretRef": {"name": "keys"}}
LATER = "2021-01-01T00:00:00Z"


def arguments(pod):
    return dict(each.partition("=")[::2] for each in main_container(pod)["args"])


class World:
    """It keeps what a round writes, and a new pod is at once ready and attached."""

    def __init__(self, *backings):
        self.resources, self.pods, self.secrets, self.directories = {}, {}, {}, {}
        self.now, self.answers = NOW, True
        self.set_keys("first")
        self.apply(namenode(), *backings)
        self.settle()

    def apply(self, *manifests):
        for manifest in map(stored, manifests):
            self.resources[Ref.to(manifest)] = self.resources.get(Ref.to(manifest), {}) | manifest

    def delete(self, name="demo"):
        del self.resources[Ref(Kind.Backing, "default", name)]
        self.pods = {key: pod for key, pod in self.pods.items() if f"{name}-backing" not in key}

    def set_keys(self, text, **metadata):
        secret = stored(Kind.Secret.manifest({"name": "keys", **metadata}, data={"KEY": text}))
        self.secrets[Ref.to(secret)] = secret

    def report(self, path="/data", **facts):
        self.directories[path] = self.directories[path]._replace(**facts)

    def servers(self):
        return {
            name: arguments(pod) for name, pod in self.pods.items() if "backing" in arguments(pod)
        }

    def round(self):
        """Returns the names of the pods that it deleted."""
        backings = tuple(
            each._replace(
                servers=tuple(n for n, a in self.servers().items() if a["--path"] == path)
            )
            for path, each in self.directories.items()
        )
        answer = (
            Status("c", 1, 0, 0, (), (), (), backings=backings) if self.answers else "timed out"
        )
        seen = observed(
            self.resources.values(),
            [node("n0")],
            self.pods.values(),
            supporting=dict(self.secrets),
            stores={CLUSTER: answer},
        )
        self.actions = [a for b in plan(dataclasses.replace(seen, now=self.now)) for a in b.actions]
        for action in self.actions:
            match action:
                case Create({"kind": "Pod"} as pod) if PodInfo.of(pod).member:
                    self.start(stored(pod))
                case Delete({"kind": "Pod"} as pod):
                    del self.pods[pod["metadata"]["name"]]
                case SetStatus(target, status) if Ref.to(target) in self.resources:
                    self.resources[Ref.to(target)]["status"] = status
                case Detach(_, path, keep_dirty):
                    assert keep_dirty or not self.directories[path].dirty_files
                    del self.directories[path]
        return [a.target["metadata"]["name"] for a in self.actions if isinstance(a, Delete)]

    def settle(self):
        return [deleted for _ in range(8) if (deleted := self.round())]

    def start(self, pod):
        pod["spec"]["nodeName"] = "n0"
        pod["status"] = {
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"name": "crail", "state": {"running": {"startedAt": ""}}}],
        }
        self.pods[pod["metadata"]["name"]] = pod
        if "backing" in (given := arguments(pod)):
            path, url, owner = given["--path"], given["--url"], given["--owner"]
            new = BackingStatus(
                path, url, False, owner, "ready", (), None, *[0] * 5, (), None, *[0] * 4
            )
            assert self.directories.setdefault(path, new).url == url
            self.report(path, owner=owner)

    def status(self, name="demo"):
        return self.resources[Ref(Kind.Backing, "default", name)]["status"]

    def says(self, name="demo", kind=Kind.Backing, about="Ready"):
        found = condition(self.resources[Ref(kind, "default", name)], about)
        return f"{found['reason']}: {found['message']}"


def test_a_pod_gets_the_spec_and_the_secret_and_listens_for_no_calls():
    spec = {"writeBack": True, "preload": True, "refreshSeconds": 5, "serviceAccountName": "reader"}
    pod = template(backing(**spec, **KEYS, rdma={"resourceName": VF})).member(0, "n0", 0)
    flags = "--http", "--path", "--url", "--owner", "--name", "--write-back", "--preload"
    assert list(arguments(pod)) == ["backing", *flags, "--refresh"]
    assert main_container(pod)["envFrom"] == [KEYS]
    assert [port["name"] for port in main_container(pod)["ports"]] == ["http"]
    assert pod["spec"]["serviceAccountName"] == "reader"
    assert pod["spec"]["automountServiceAccountToken"] is False


def test_a_variables_name_in_the_url_stays_text():
    pod = template(backing(url="s3://bucket/$(AWS_SECRET_ACCESS_KEY)")).pod
    assert arguments(pod)["--url"] == "s3://bucket/$$(AWS_SECRET_ACCESS_KEY)"


@pytest.mark.parametrize("url", [" S3://bucket/data/", "s3a://bucket/data\n"])
def test_respelling_the_path_or_url_changes_no_pod(url):
    assert template(backing(path="data/", url=url)).digest == template(backing()).digest


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://minio:9000/bucket", "an s3:// URL begins with the bucket"),
        ("s3://bucket/data/*", "the bucket's URL names a prefix and not a pattern"),
        ("s3:// bucket", "' bucket' is no bucket's name"),
    ],
)
def test_a_url_that_no_server_would_take_is_named_and_stops_none(url, cause):
    world = World(backing())
    world.apply(backing(url=url))
    assert (world.settle(), list(world.directories)) == ([], ["/data"])
    assert world.says().startswith(f"InvalidSpec: url: {cause}")


def test_members_are_counted_against_their_node():
    world = World(backing(replicas=3, resources={"requests": {"memory": "12Gi"}}))
    assert world.says().startswith("Unplaced: demo-backing-2: ")


def test_new_keys_replace_the_pods_one_at_a_time_and_a_new_label_does_not():
    world = World(backing(replicas=2, **KEYS))
    world.set_keys("first", labels={"touched": "yes"})
    assert world.settle() == []
    world.set_keys("second")
    assert world.settle() == [["demo-backing-1"], ["demo-backing-0"]]
    assert world.says().startswith("Ready")


def test_without_its_secret_no_pod_is_made_and_none_is_removed():
    world = World(backing(**KEYS))
    world.secrets.clear()
    world.apply(backing(replicas=2, **KEYS))
    assert (world.settle(), list(world.servers())) == ([], ["demo-backing-0"])
    assert world.says().startswith("NoSecret: secretRef: no Secret keys")


def test_the_status_shows_the_directory_and_rests_while_that_does():
    world = World(backing())
    figures = {
        "files": 9,
        "resident_files": 4,
        "resident": 4 << 20,
        "dirty_files": 2,
        "conflicts": 1,
    }
    world.report(**figures, dirty_seconds=90, preloaded=0.999, error="AccessDenied\x1b[2J")
    world.round()
    shown = {"residentFiles": 4, "dirtyFiles": 2, "conflictingFiles": 1, "preloaded": "99%"}
    assert world.status().items() >= (shown | {"dirtySince": format_time(NOW - 90)}).items()
    assert world.says() == "BucketError: AccessDenied [2J"
    assert world.says(about="Degraded").startswith("Conflicts: ")

    world.now += 60
    world.report(dirty_seconds=148.5)
    world.round()
    assert not [
        a for a in world.actions if isinstance(a, SetStatus) and a.target["kind"] == "Backing"
    ]

    world.report(dirty_files=0, conflicts=0, error=None)
    world.round()
    assert "dirtySince" not in world.status()
    assert world.says(about="Degraded").startswith("Healthy")


def test_pods_and_figures_stay_when_the_namenode_is_gone():
    world = World(backing(writeBack=True))
    world.report(dirty_files=2)
    world.round()
    del world.resources[CLUSTER]
    assert world.settle() == []
    assert world.says().startswith("NoNameNode")
    assert world.status()["dirtyFiles"] == 2


@pytest.mark.parametrize("path", ["/data/", "/data/images/train", "/data/images"])
def test_of_two_that_overlap_the_one_that_runs_stays_even_if_it_is_younger(path):
    younger = backing("younger", path="/data/images")
    younger["metadata"]["creationTimestamp"] = LATER
    world = World(younger, backing(path="/data/images2"))
    assert len(world.servers()) == 2
    world.apply(backing(path=path))
    assert world.settle() == []
    assert world.says().startswith("Overlaps: Backing younger backs /data/images,")
    world.delete("younger")
    world.settle()
    assert (world.says()[:5], list(world.directories)) == ("Ready", [path.rstrip("/")])


def test_of_two_that_are_applied_together_only_one_starts():
    assert list(World(backing("a"), backing("b")).servers()) == ["a-backing-0"]


def test_a_deleted_backing_is_detached_but_not_one_by_hand_or_with_orphans():
    world = World(backing(), backing("orphaned", path="/other"))
    world.directories["/mine"] = world.directories["/data"]._replace(path="/mine", owner="")
    world.delete()
    del world.resources[Ref(Kind.Backing, "default", "orphaned")]
    world.servers = dict  # The NameNode has just started.
    world.settle()
    assert sorted(world.directories) == ["/mine", "/other"]


def test_dirty_files_outlast_their_backing_and_wait_for_one_of_the_same_target():
    world = World(backing(writeBack=True))
    world.report(dirty_files=3)
    world.delete()
    world.apply(backing("next", url="s3://other"))
    world.settle()
    kept = "/data keeps 3 dirty files"
    assert world.says(kind=Kind.NameNode, about="Degraded").startswith(f"DirtyFilesKept: {kept}")
    assert world.says("next").startswith(f"PathInUse: {kept}")
    assert not world.servers()

    world.apply(backing("next", writeBack=True))
    world.settle()
    assert world.status("next")["dirtyFiles"] == 3
    assert world.says(kind=Kind.NameNode, about="Degraded").startswith("Healthy")


def test_removals_that_the_bucket_lacks_keep_a_directory_backed_too():
    world = World(backing(writeBack=True))
    world.report(deletions=2)
    world.delete()
    world.settle()
    assert "and 2 removals" in world.says(kind=Kind.NameNode, about="Degraded")


@pytest.mark.parametrize("change", [{"url": "s3://other"}, {"path": "/new"}, {"writeBack": False}])
def test_a_change_waits_until_the_old_servers_have_written_back(change):
    world = World(backing(replicas=2, writeBack=True))
    world.report(dirty_files=3)
    world.apply(manifest := backing(replicas=2, **{"writeBack": True} | change))
    assert world.settle() == []
    assert "/data keeps 3 dirty files" in world.says()
    world.answers = False
    assert world.settle() == []

    world.answers = True
    world.report(dirty_files=0)
    world.settle()
    assert list(world.servers().values()) == [arguments(template(manifest).pod)] * 2
    assert (world.says()[:5], list(world.directories)) == ("Ready", [manifest["spec"]["path"]])


def test_a_mistyped_url_can_be_put_right_although_the_directory_has_files():
    world = World(backing(url="s3://bukcet", writeBack=True))
    world.report(state="listing", dirty_files=3)
    world.apply(backing(writeBack=True))
    world.settle()
    assert world.directories["/data"].url == "s3://bucket/data"
