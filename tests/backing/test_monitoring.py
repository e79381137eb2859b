"""The chart's dashboard and alerts, in a real Prometheus that scrapes real servers."""

import contextlib
import errno
import itertools
import math
import re

import prometheus_client
import pytest
import yaml

from crail_operator.plan.actions import Batch
from crail_operator.reconcile import metrics as operator
from tests.data import MIB
from tests.lab.kube import ROOT
from tests.lab.objects import datanode, stored
from tests.lab.prometheus import Prometheus, unused_address
from tests.process.namenodes import ReplicatedCluster
from tests.waiting import until

FILES = ROOT / "charts/crail-operator/files"
DASHBOARD = yaml.safe_load((FILES / "dashboard.yaml").read_text())
VARIABLES = {"$namespace": "team", "$cluster": "demo", "$__rate_interval": "1m"}


class MonitoredCluster(ReplicatedCluster):
    def add_namenode(self, wait=True):
        return super().add_namenode(wait, http=unused_address())

    def targets(self):
        """With the labels that the chart's PodMonitor gives."""
        labels = {"namespace": "team", "crail_dev_cluster": "demo"}
        servers = *self.namenodes, *self.datanodes, *self.backings
        return {each.options["http"]: labels | {"pod": each.name} for each in servers}


def hasty_rules():
    """The chart's, without their waits of several minutes."""
    rules = re.sub(r" +for: \d+m\n", "", (FILES / "alerts.yaml").read_text())
    return rules.replace("[5m]", "[3s]").replace("age_seconds) > 900", "age_seconds) > 0.9")


def filled(query):
    return re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query)


@pytest.fixture
def monitored(bucket, proxy, tmp_path):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(MonitoredCluster(memory="256Ki", dead_time=1))
        for _ in range(2):
            cluster.add_datanode(wait=False, capacity="8Mi", http=unused_address())
        bucket.put_all({f"{number}": bytes(MIB) for number in range(24)})
        options = {"write_back": True, "owner": "images", "http": unused_address()}
        cluster.add_backing("/secret-name", bucket.url, proxy.environment, **options)
        server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
        stack.callback(server.server_close)
        stack.callback(server.shutdown)
        targets = cluster.targets() | {f"127.0.0.1:{server.server_port}": {"namespace": "system"}}
        prometheus = Prometheus(tmp_path, targets, hasty_rules())
        stack.callback(prometheus.close)
        prometheus.wait_until_scraping()
        yield cluster, prometheus


def fill(write):
    with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
        any(map(write, itertools.count()))


def test_every_panel_has_data_and_every_alert_fires_only_when_it_should(monitored, bucket, proxy):
    cluster, prometheus = monitored
    fs, gauges, resource = cluster.connect(transport="tcp"), operator.ResourceGauges(), datanode()
    rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    fired = {}

    def expect_alerts(*names, operator_runs=True):
        def firing():
            if operator_runs:
                operator.ROUNDS.observe(0.01)
            alerts = prometheus.get("alerts")["alerts"]
            fired.update({each["labels"]["alertname"]: each["annotations"] for each in alerts})
            last[:] = sorted(each["labels"]["alertname"].removeprefix("Crail") for each in alerts)
            return last == sorted(names)

        last = []
        with contextlib.suppress(AssertionError):
            until(firing, 30, interval=0.2)
        assert last == sorted(names)

    def value(query):
        return next((number for _, number in prometheus.query(query)), None)

    # All is well, although the store is full of a bucket's data.
    gauges.show([Batch(stored(resource, "team"), [])])
    for number in *range(24), 23:
        fs.get(f"/secret-name/{number}")
    until(lambda: value("crail_backing_hits_total{backing='images'}"), interval=0.2)
    assert value("crail_backing_misses_total") == 24
    assert value("crail_backing_fetched_bytes_total") == 24 * MIB
    assert value("crail_backing_evictions_total") >= 8
    assert value("sum(crail_used_bytes) / sum(crail_capacity_bytes)") > 0.9
    expect_alerts()
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            found = until(lambda t=target: prometheus.query(filled(t["expr"])), 10, target["expr"])
            assert not all(math.isnan(number) for _, number in found), target
            legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            assert all(labels.keys() == legend for labels, _ in found), target
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        values = prometheus.get(f"label/{label}/values", **{"match[]": filled(series)})
        assert values == [VARIABLES[f"${variable['name']}"]]
    assert "secret-name" not in str(prometheus.query("{job='crail'}"))

    # Then all goes wrong, bit by bit.
    bucket.put("contested", b"theirs")
    fs.put("/secret-name/contested", b"ours")
    until(lambda: cluster.backings[0].status.conflicts)
    proxy.inject((503, "SlowDown"), times=math.inf)
    fs.put("/secret-name/late", b"")
    fs.put("/alone", bytes(MIB // 8), replication=1)
    (holder,) = fs.locations("/alone")[0].locations
    fill(lambda n: fs.put(f"/blocks/{n}", bytes(MIB // 4)) and None)
    fill(lambda n: fs.mkdir(f"/names/{n:0200}"))
    gauges.show([Batch(stored(resource, "team"), [], ready=False, unplaced=1)])
    next(each for each in cluster.datanodes if each.options["location"] == holder).kill()
    cluster.namenodes[1].kill()
    of_operator = "MembersUnplaced", "ResourceNotReady"
    expect_alerts(
        *("BucketFailing", "WriteBackLagging", "WriteBackConflicts"),
        *("NearlyFull", "NameNodeNearlyFull", "BlocksMissing", "BlocksShortOfCopies", "NoStandby"),
        *of_operator,
    )
    cluster.namenodes[0].kill()
    expect_alerts("NoLeader", "OperatorStopped", *of_operator, operator_runs=False)
    gauges.show([])

    assert fired.keys() == {rule["name"] for rule in rules}
    for name, annotations in fired.items():
        # A label that a summary names, but that its rule has dropped, leaves a gap.
        assert not re.search(r"(^| )/|/( |$)|  |^ |<", annotations["summary"]), (name, annotations)
