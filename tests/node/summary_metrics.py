"""metrics.k8s.io, served from a real kubelet's Summary API."""

import contextlib
import json
import ssl
import threading
import urllib.request

from tests.harness.api import CONNECTION_ERRORS
from tests.harness.metrics_api import MetricsApiServer

SCRAPE_INTERVAL_S = 15


class SummaryMetricsApi(MetricsApiServer):
    """Reports what metrics-server would: each container's CPU rate and working set."""

    def __init__(self, api, certificate, kubelet_port):
        super().__init__(api, certificate)
        self._url = f"https://127.0.0.1:{kubelet_port}/stats/summary?only_cpu_and_memory=true"
        # The kubelet's certificate is self-signed.
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls_context.check_hostname, tls_context.verify_mode = False, ssl.CERT_NONE
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls_context)
        self._opener = urllib.request.build_opener(*handlers)
        self._pod_metrics = []
        self._stopped = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._run_scrape_loop, daemon=True, name="scraper").start()
        return super().__enter__()

    def __exit__(self, *error):
        self._stopped.set()
        super().__exit__(*error)

    def list_pod_metrics(self):
        return self._pod_metrics

    def _run_scrape_loop(self):
        while not self._stopped.wait(SCRAPE_INTERVAL_S):
            with contextlib.suppress(*CONNECTION_ERRORS), self._opener.open(self._url, timeout=120) as response:
                self._pod_metrics = list(filter(None, map(_convert_pod_stats, json.load(response)["pods"])))


def _convert_pod_stats(pod_stats):
    measured = [
        stats
        for stats in pod_stats.get("containers") or []
        if "usageNanoCores" in stats.get("cpu", {}) and stats.get("memory", {}).get("workingSetBytes")
    ]
    containers = [
        {
            "name": stats["name"],
            "usage": {"cpu": f"{stats['cpu']['usageNanoCores']}n", "memory": str(stats["memory"]["workingSetBytes"])},
        }
        for stats in measured
    ]
    return measured and {
        "metadata": {key: pod_stats["podRef"][key] for key in ("name", "namespace")},
        "timestamp": min(stats["cpu"]["time"] for stats in measured),
        "window": f"{SCRAPE_INTERVAL_S}s",
        "containers": containers,
    }
