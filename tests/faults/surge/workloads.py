"""The Deployments of the surge soak. Each is exempt until its turn, and then needs exactly one eviction."""

import contextlib

from tests.faults.invariant_checker import compute_skew, get_cpu_request
from tests.faults.supervisor import TIMEOUT_S
from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.waiting import wait_until

NAMESPACE = "shop"
_TARGET_CPU = "300m"


class SurgeWorkload:
    """With `needs_move`, three replicas at 2/1/0 under a soft constraint. Otherwise one replica that needs a resize.

    With `has_pdb`, a PDB allows no unavailable pod. Without it, only Trimtab itself prevents an early eviction.
    """

    def __init__(self, cluster, name, *, needs_move, has_pdb):
        self._cluster, self._api, self.name, self.needs_move = cluster, cluster.api, name, needs_move
        self.replicas = self.min_ready_count = 3 if needs_move else 1
        self.max_evictions, self._has_pdb = 1, has_pdb

    def create(self):
        """Call this while only two zones have nodes."""
        constraints = [objects.build_spread_constraint(self.name, is_hard=False)] if self.needs_move else None
        deployment = objects.build_deployment(self.name, NAMESPACE, replicas=self.replicas, constraints=constraints)
        deployment["metadata"]["annotations"] = {"trimtab.io/exempt": "true"}
        self._api.create(deployment)
        if self._has_pdb:
            self._api.create(objects.build_pdb(self.name, NAMESPACE, minAvailable=self.replicas))
        if not self.needs_move:
            self._api.create(objects.build_vpa(self.name, NAMESPACE, recommenders=[{"name": "external"}]))
            recommendation = {"containerRecommendations": [{"containerName": "app", "target": {"cpu": _TARGET_CPU}}]}
            patch = {"status": {"recommendation": recommendation}}
            self._api.patch("VerticalPodAutoscaler", self.name, NAMESPACE, patch, subresource="status")

    def delete(self):
        self.replicas = self.min_ready_count = 0
        for kind in ("PodDisruptionBudget", "Deployment"):
            self._api.delete(kind, self.name, NAMESPACE)

    def patch_deployment(self, patch):
        self._api.patch("Deployment", self.name, NAMESPACE, patch)

    def set_exempt(self, is_exempt):
        self.patch_deployment({"metadata": {"annotations": {"trimtab.io/exempt": "true" if is_exempt else None}}})

    def list_pods(self):
        return self._api.list_active_pods(NAMESPACE, f"app={self.name}")

    def list_pod_names(self):
        return {pod["metadata"]["name"] for pod in self.list_pods()}

    @contextlib.contextmanager
    def keep_new_pods_unready(self):
        for pod_name in self.list_pod_names():
            self._cluster.kubelet.set_behaviour(NAMESPACE, pod_name, is_ready=True)
        self._cluster.kubelet.set_behaviour(NAMESPACE, self.name, is_ready=False)
        try:
            yield
        finally:
            self._cluster.kubelet.set_behaviour(NAMESPACE, self.name, is_ready=True)

    def wait_for_surge(self):
        """Wait until a pod is released and its replacement runs. Return the name of the released pod."""

        def find_released_name():
            pods = [pod for pod in self.list_pods() if pod["status"]["phase"] == "Running"]
            names = [pod["metadata"]["name"] for pod in pods if "pod-template-hash" not in pod["metadata"]["labels"]]
            return len(pods) > self.replicas and names and names[0]

        return wait_until(find_released_name, TIMEOUT_S, description=f"{self.name} has a surge", interval_s=0.25)

    def is_settled(self):
        """Return whether it has exactly its replicas, each Ready, owned and without the annotation of a release."""
        pods = self.list_pods()
        return len(pods) == self.replicas and all(
            is_ready(pod)
            and pod["metadata"].get("ownerReferences")
            and "trimtab.io/released" not in pod["metadata"].get("annotations", {})
            for pod in pods
        )

    def is_converged(self):
        pods = self.list_pods()
        is_sized = all(get_cpu_request(pod) == _TARGET_CPU for pod in pods)
        return (compute_skew(pods) <= 1 if self.needs_move else is_sized) and self.is_settled()
