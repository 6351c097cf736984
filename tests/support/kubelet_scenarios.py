"""Pods whose status the real kubelet and the fake one must both report as recorded in tests/data/pod-statuses."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.waiting import wait_until

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "data/pod-statuses"
BUSYBOX_IMAGE = "localhost/busybox:test"
# The host network and the absent token save emulated CPU time.
POD_FIELDS = {"hostNetwork": True, "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 1}
IDLE_SCRIPT = "exec sleep inf"


def build_allocation_script(size_mib):
    """Return a script that holds `size_mib` of anonymous memory, since dd blocks on the pipe with a full buffer."""
    return f"dd if=/dev/zero bs={size_mib}M count=1 | sleep inf"


def build_page_cache_script(size_mib):
    return f"dd if=/dev/zero of=/tmp/file bs=1M count={size_mib} conv=fsync && {IDLE_SCRIPT}"


def build_container(script=IDLE_SCRIPT, name="app", *, cpu="10m", memory="32Mi", **fields):
    command = ["sh", "-c", script]
    return objects.build_container(name, cpu=cpu, memory=memory, image=BUSYBOX_IMAGE, command=command, **fields)


class Scenario(NamedTuple):
    container: dict
    sidecars: tuple = ()
    resize: dict | None = None
    """The resources to request once the pod is Ready. `{cpu}` is the node's allocatable CPU."""
    fake_behaviour: dict = {}
    """What the fake kubelet must be told, since it does not run the container's command."""


SCENARIOS = {
    "running-with-sidecar": Scenario(
        build_container(), (build_container(name="sidecar", limits={"memory": "32Mi"}, restartPolicy="Always"),)
    ),
    "oom-back-off": Scenario(
        build_container(build_allocation_script(48), memory="16Mi", limits={"memory": "32Mi"}),
        fake_behaviour={"required_memory": "48Mi"},
    ),
    "sandbox-not-created": Scenario(build_container(memory="1Mi", limits={"memory": "1Mi"})),
    "resize-error": Scenario(
        build_container(
            build_page_cache_script(60),
            limits={"memory": "400Mi"},
            readinessProbe={"exec": {"command": ["pidof", "sleep"]}, "timeoutSeconds": 60, "periodSeconds": 20},
        ),
        resize={"limits": {"memory": "40Mi"}},
        fake_behaviour={"resize_state": "Error"},
    ),
    "resize-infeasible": Scenario(build_container(), resize={"requests": {"memory": "100Gi"}}),
    "resize-deferred": Scenario(build_container(), resize={"requests": {"cpu": "{cpu}"}}),
}


def load_recorded_pod(name):
    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text())


def summarize_status(pod):
    """Return the status of `pod` without its times, identifiers, restart counts and the numbers in its messages."""

    def summarize_state(state):
        return {kind: (fields.get("reason"), fields.get("exitCode")) for kind, fields in state.items()}

    status = pod["status"]
    conditions = {
        condition["type"]: (
            *map(condition.get, ("status", "reason", "observedGeneration")),
            re.sub(r"\d+", "N", condition.get("message", "")),
        )
        for condition in status.get("conditions", [])
    }
    containers = [
        (
            *map(container.get, ("name", "ready", "started", "resources", "allocatedResources")),
            *map(summarize_state, (container["state"], container["lastState"])),
        )
        for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    ]
    return status["phase"], status.get("observedGeneration"), conditions, containers


def create_scenario_pod(api, name, namespace, node_name):
    scenario = SCENARIOS[name]
    sidecar_fields = {"initContainers": list(scenario.sidecars)} if scenario.sidecars else {}
    fields = {"containers": [scenario.container], "nodeName": node_name, **sidecar_fields, **POD_FIELDS}
    api.create(objects.build_pod(name, namespace, **fields))


def complete_scenario(api, name, namespace, **wait_options):
    """Resize the pod if its scenario does, and wait until its status matches the recorded one."""
    if resources := SCENARIOS[name].resize:
        wait_until(lambda: is_ready(api.get("Pod", name, namespace)), **wait_options)
        node = api.get("Node", api.get("Pod", name, namespace)["spec"]["nodeName"])
        resources = json.loads(json.dumps(resources).replace("{cpu}", node["status"]["allocatable"]["cpu"]))
        patch = {"spec": {"containers": [{"name": "app", "resources": resources}]}}
        api.patch("Pod", name, namespace, patch, subresource="resize", strategic=True)
    expected_summary = summarize_status(load_recorded_pod(name))

    def has_recorded_status():
        actual_summary = summarize_status(api.get("Pod", name, namespace))
        assert actual_summary == expected_summary, f"{actual_summary} differs from {expected_summary}"
        return True

    wait_until(has_recorded_status, **wait_options)
