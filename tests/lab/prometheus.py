"""A real Prometheus on loopback."""

import contextlib
import json
import socket
import subprocess
import urllib.parse
import urllib.request

from tests.lab.programs import installed
from tests.waiting import until

PACKAGE = "prometheus=2.34.0"


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return f"127.0.0.1:{unused.getsockname()[1]}"


class Prometheus:
    """`targets` has the labels for each address. `rules` is the text of a file of them."""

    def __init__(self, directory, targets, rules):
        program, self.address = installed("prometheus", PACKAGE), unused_address()
        static = [{"targets": [address], "labels": labels} for address, labels in targets.items()]
        settings = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "crail", "static_configs": static}],
        }
        (directory / "rules.yaml").write_text(rules)
        (directory / "prometheus.yml").write_text(json.dumps(settings))
        command = program, f"--web.listen-address={self.address}", "--log.level=warn"
        self._process = subprocess.Popen(command, cwd=directory, env={})

    def get(self, what, **parameters):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        query = urllib.parse.urlencode(parameters)
        with direct.open(f"http://{self.address}/api/v1/{what}?{query}", timeout=20) as reply:
            return json.load(reply)["data"]

    def query(self, expression):
        """The labels and the value of each series."""
        found = self.get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def wait_until_scraping(self):
        def is_scraping():
            assert self._process.poll() is None, "Prometheus has exited"
            with contextlib.suppress(OSError):
                return {each["health"] for each in self.get("targets")["activeTargets"]} == {"up"}

        until(is_scraping, interval=0.2)

    def close(self):
        self._process.kill()
        self._process.wait()
