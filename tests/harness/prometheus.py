"""A real Prometheus server."""

import json
import subprocess
import urllib.parse

from tests.harness.processes import Component, fetch_url, reserve_port
from tests.harness.programs import ensure_program, ensure_promtool


class PrometheusServer(Component):
    """Serves at `url`. Loads `history` (OpenMetrics text with timestamps) and scrapes `targets` (HOST:PORT)."""

    def __init__(self, history=None, *, targets=(), flags=()):
        self._history, self._targets, self._flags = history, list(targets), flags

    def open(self):
        address = f"127.0.0.1:{reserve_port()}"
        self.url = f"http://{address}"
        job = {"job_name": "trimtab", "scrape_interval": "1s", "static_configs": [{"targets": self._targets}]}
        (self.directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        if self._history:
            (self.directory / "history").write_text(self._history.removesuffix("# EOF\n") + "# EOF\n")
            backfill_arguments = [
                "tsdb",
                "create-blocks-from",
                "--max-block-duration=1000h",
                "openmetrics",
                "history",
                "data",
            ]
            result = subprocess.run(
                [ensure_promtool(), *backfill_arguments], cwd=self.directory, capture_output=True, text=True
            )
            assert result.returncode == 0, result.stderr
        command = [ensure_program("prometheus"), f"--web.listen-address={address}", "--storage.tsdb.retention.time=10y"]
        self.server = self.add_process(
            "prometheus", [*command, *self._flags], readiness_probe=lambda: fetch_url(f"{self.url}/-/ready")
        )
        self.start()

    def query_instant(self, expression):
        response_body = fetch_url(f"{self.url}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        assert response_body, f"Prometheus rejected the query {expression!r}"
        return json.loads(response_body)["data"]["result"]
