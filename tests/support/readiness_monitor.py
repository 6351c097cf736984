"""Measures pod availability from a watch on the API server. It shares no code with the product."""

import threading
from collections import defaultdict

from tests.harness.api import is_ready
from tests.harness.pod_status import get_workload_name


class ReadinessMonitor:
    """Records the minimum number of Ready pods of each workload."""

    def __init__(self, api):
        self._api = api
        self._ready_uids = defaultdict(set)
        self.min_ready_counts = {}

    def __enter__(self):
        pod_list = self._api.request("GET", "/api/v1/pods")
        for pod in pod_list["items"]:
            self._update_pod(pod, is_present=True)
        self.min_ready_counts = {workload: len(pods) for workload, pods in self._ready_uids.items()}
        self.initial_ready_counts = dict(self.min_ready_counts)
        self._is_stopping = False
        threading.Thread(target=self._watch_pods, args=(pod_list["metadata"]["resourceVersion"],), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._is_stopping = True

    def get_max_unavailable(self, namespace, name="web"):
        return self.initial_ready_counts[namespace, name] - self.min_ready_counts[namespace, name]

    def count_ready_pods(self, namespace):
        return sum(len(uids) for workload, uids in list(self._ready_uids.items()) if workload[0] == namespace)

    def _watch_pods(self, resource_version):
        try:
            for event_type, pod in self._api.watch("Pod", resource_version=resource_version, timeout_s=3600):
                if self._is_stopping:
                    return
                workload = self._update_pod(pod, is_present=event_type != "DELETED")
                if workload in self.min_ready_counts:
                    self.min_ready_counts[workload] = min(
                        self.min_ready_counts[workload], len(self._ready_uids[workload])
                    )
        except Exception:
            if not self._is_stopping:
                raise

    def _update_pod(self, pod, is_present):
        metadata = pod["metadata"]
        workload = (metadata["namespace"], get_workload_name(pod))
        if is_present and is_ready(pod) and "deletionTimestamp" not in metadata:
            self._ready_uids[workload].add(metadata["uid"])
        else:
            self._ready_uids[workload].discard(metadata["uid"])
        return workload
