"""Cluster states in which Trimtab must stop: pauses, node failures, and a policy that denies its sizes."""

import time

from tests.faults.churn import NAMESPACES, SPARE_NODES, build_memory_cap, retry_api_call
from tests.faults.invariant_checker import Pause, WorkloadExpectations
from tests.faults.supervisor import TIMEOUT_S
from tests.harness import objects
from tests.harness.api import CONNECTION_ERRORS, HarnessApiError
from tests.harness.waiting import wait_until

# A view is trusted for 15 s after its last heartbeat, and a decision for 5 s more.
PROPAGATION_DELAY_S = 20
_MEMORY_CAP = "256Mi"
_OVER_CAP_SIZE = {"cpu": "300m", "memory": "512Mi"}


def _expect_no_disruptions(run, reason):
    start_s = time.time() + PROPAGATION_DELAY_S
    time.sleep(PROPAGATION_DELAY_S + 6)
    run.checker.forbid_disruptions(reason, start_s, time.time())


def _pause_and_resume(run, rng, driver, kind, name, pause):
    """Pause the object `name` and delete a pod of `driver`, so that admission and the evictor both have a candidate."""
    api, checker = run.cluster.api, run.checker

    def set_pause_annotation(value):
        namespace = None if kind == "Namespace" else driver.namespace
        if api.get(kind, name, namespace):  # A driver deletes a workload that is in backoff.
            api.patch(kind, name, namespace, {"metadata": {"annotations": {"trimtab.io/paused": value}}})

    checker.pauses.append(pause)
    retry_api_call(set_pause_annotation, "true")
    pause.effective_s = time.time() + PROPAGATION_DELAY_S
    time.sleep(PROPAGATION_DELAY_S)
    old_uids = {pod["metadata"]["uid"] for pod in checker.list_active_pods(driver.name)}
    deleted_pod = rng.choice(sorted(pod["metadata"]["name"] for pod in checker.list_active_pods(driver.name)))
    retry_api_call(api.delete, "Pod", deleted_pod, driver.namespace)
    wait_until(
        lambda: {pod["metadata"]["uid"] for pod in checker.list_available_pods(driver.name)} - old_uids,
        TIMEOUT_S,
        description=f"{deleted_pod} is replaced",
    )
    time.sleep(4)
    pause.end_s = time.time()
    retry_api_call(set_pause_annotation, None)
    pause.is_removed = True


def _choose_vpa_driver(run, rng):
    return rng.choice([driver for driver in run.churn.drivers if driver.mode])


def pause_cluster(run, rng):
    _pause_and_resume(run, rng, _choose_vpa_driver(run, rng), "Namespace", "trimtab", Pause(None, None))


def pause_namespace(run, rng):
    driver = _choose_vpa_driver(run, rng)
    _pause_and_resume(run, rng, driver, "Namespace", driver.namespace, Pause(driver.namespace, None))


def pause_workload(run, rng):
    driver = _choose_vpa_driver(run, rng)
    _pause_and_resume(run, rng, driver, driver.kind, driver.name, Pause(driver.namespace, driver.name))


def fail_spare_nodes(run, rng):
    run.cluster.kubelet.fail_nodes(SPARE_NODES)
    _expect_no_disruptions(run, "circuit breaker")
    run.cluster.kubelet.recover_nodes(SPARE_NODES)


def cap_memory(run, rng):
    """Deny a VPA's size by policy. Both remain, so the rest of the run checks that no second pod is evicted."""
    api, checker = run.cluster.api, run.checker
    name, namespace = f"capped{len(checker.expectations_by_workload)}", rng.choice(NAMESPACES)
    expectations = checker.expectations_by_workload[name] = WorkloadExpectations(
        replicas=3, max_unavailable=1, is_capped=True
    )
    for item in (
        *build_memory_cap(_MEMORY_CAP),
        objects.build_deployment(name, namespace, replicas=expectations.replicas),
    ):
        retry_api_call(api.create, item)
    wait_until(lambda: _is_denied(api, namespace), TIMEOUT_S, description="the policy is in effect")
    wait_until(
        lambda: len(checker.list_available_pods(name)) == expectations.replicas,
        TIMEOUT_S,
        description=f"{name} is Ready",
    )
    old_uids = {pod["metadata"]["uid"] for pod in checker.list_active_pods(name)}
    expectations.cpu, expectations.allowed_disruptions = _OVER_CAP_SIZE["cpu"], 1
    policies = [{"containerName": "*", "minAllowed": _OVER_CAP_SIZE, "maxAllowed": _OVER_CAP_SIZE}]
    retry_api_call(api.create, objects.build_vpa(name, namespace, policies=policies))
    wait_until(lambda: expectations.allowed_disruptions < 1, TIMEOUT_S, description=f"a pod of {name} is evicted")
    wait_until(
        lambda: {pod["metadata"]["uid"] for pod in checker.list_available_pods(name)} - old_uids,
        TIMEOUT_S,
        description=f"the evicted pod of {name} is replaced",
    )


def _is_denied(api, namespace):
    try:
        pod = objects.build_pod("probe", namespace, **_OVER_CAP_SIZE)
        api.request("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)
    except (HarnessApiError, *CONNECTION_ERRORS) as error:
        return "denied" in str(error)
    return False
