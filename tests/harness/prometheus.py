"""A real Prometheus on loopback, with the files of monitoring/, that scrapes one target."""

import json
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request

from .examples import free_port
from .target import CACHE, ROOT, wait_until

# scripts/lib/test-integrations.sh unpacks Prometheus here.
PROGRAMS = CACHE / "prometheus"
MONITORING = ROOT / "monitoring"


class Prometheus:
    def __init__(self, target):
        self.instance = target.rpc("metrics_get_listeners")[0]["address"]
        self.address = f"127.0.0.1:{free_port()}"
        folder = target.folder / "prometheus"
        shutil.copytree(MONITORING, folder)
        config = folder / "prometheus.yml"
        config.write_text(config.read_text().replace("127.0.0.1:9001", self.instance).replace("15s", "500ms"))
        flags = [
            f"--config.file={config}",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={self.address}",
        ]
        self.process = subprocess.Popen([PROGRAMS / "prometheus", *flags, "--log.level=warn"])

    def close(self):
        self.process.kill()
        self.process.wait()

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=60) as response:
            return json.load(response)["data"]

    def query(self, expression):
        """The labels of each series that has a number as its value now."""
        results = self.get("query", query=expression)["result"]
        return [result["metric"] for result in results if result["value"][1] != "NaN"]

    def wait_for(self, expression):
        def holds():
            assert self.process.poll() is None
            try:
                return self.query(expression)
            except urllib.error.URLError:
                # It refuses connections and then answers 503 while it starts.
                return False

        wait_until(holds, expression)

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]
