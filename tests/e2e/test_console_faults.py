"""The console in a browser, while a live cluster goes through each fault. The tests of a mode run in order."""

import json
import re
import time

import pytest

from tests.harness import objects
from tests.harness.processes import reserve_port
from tests.harness.product import TrimtabInstance, run_trimtab
from tests.harness.staging import add_nodes, create_bound_workload
from tests.harness.waiting import wait_until
from tests.support.browser import launch_browser
from tests.support.cluster_operations import install_crds
from tests.support.kubernetes_features import requires_in_place_resize
from trimtab.api.annotations import PAUSED

pytestmark = [pytest.mark.extended, requires_in_place_resize]

NODE_NAMES = [zone + index for zone in "abc" for index in "12"]
KAFKA_PROCESSES = ("watcher recommender updater topology admission reporter", "evictor", "console")
SIZE = {"cpu": "100m", "memory": "512Mi"}
POLICIES = {
    "capped": {"maxAllowed": SIZE},
    "floored": {"minAllowed": SIZE},
    "uncontrolled": {"controlledResources": ["memory"], "minAllowed": {"memory": "512Mi"}},
    "off": {"mode": "Off"},
}


class LiveConsole:
    def __init__(self, cluster, trimtab, page, namespace, screenshot_directory):
        self.cluster, self.trimtab, self.page, self.namespace = cluster, trimtab, page, namespace
        self._screenshot_directory = screenshot_directory

    def wait_for_text(self, path, selector, text):
        """Reload `path` until the element `selector` contains `text`. Save a screenshot, and return the page's text."""

        def has_text():
            self.page.goto(self.trimtab.url + path)
            return text in " ".join(self.page.locator(selector).all_inner_texts())

        try:
            wait_until(has_text, 45, description=f"{text!r} in {selector} of {path}")
        finally:
            file_name = re.sub(r"\W+", "-", f"{path} {text}").strip("-")
            self.page.screenshot(path=self._screenshot_directory / f"{file_name}.png", full_page=True)
        return self.page.inner_text("body")

    def wait_for_size_code(self, name, code):
        """Wait for `code` on the page and in the JSON API, and return the page's text."""
        text = self.wait_for_text(f"/workloads/{self.namespace}/{name}", "#size .badge", code)
        assert json.loads(self.trimtab.fetch_path(f"/api/workloads/{self.namespace}/{name}"))["size"]["code"] == code
        return text

    def wait_for_metric(self, line):
        wait_until(lambda: line in (self.trimtab.fetch_path("/metrics") or ""), 30, description=line)

    def set_paused(self, value):
        self.cluster.api.patch("Namespace", self.namespace, None, {"metadata": {"annotations": {PAUSED: value}}})


@pytest.fixture(scope="module")
def shared_cluster(module_cluster):
    install_crds(module_cluster)
    add_nodes(module_cluster, *(objects.build_node(name, f"zone-{name[0]}") for name in NODE_NAMES))
    module_cluster.metrics.install()
    return module_cluster


def create_workloads(cluster, namespace):
    cluster.api.create(objects.build_namespace(namespace), objects.build_pdb("web", namespace, minAvailable=3))
    cluster.kubelet.set_behaviour(namespace, age_s=86400)
    cluster.kubelet.set_behaviour(namespace, "deferred", resize_state="Deferred")
    cluster.metrics.set_usage(namespace, cpu="600m", memory="100Mi")
    cluster.metrics.set_usage(namespace, "floored", cpu="5m", memory="100Mi")
    for name, policy in POLICIES.items():
        vpa = objects.build_vpa(name, namespace, mode="InPlace", policies=[{"containerName": "*", **policy}])
        cluster.api.create(objects.build_deployment(name, namespace, **SIZE), vpa)
    cluster.api.create(
        objects.build_deployment("deferred", namespace, **SIZE),
        objects.build_vpa("deferred", namespace, mode="InPlace"),
        objects.build_deployment("idle", namespace, replicas=0),
        objects.build_vpa("web", namespace, policies=[{"containerName": "*", "minAllowed": SIZE | {"cpu": "500m"}}]),
    )
    web = objects.build_deployment(
        "web", namespace, replicas=3, constraints=[objects.build_spread_constraint()], **SIZE
    )
    create_bound_workload(cluster, web, ["a1", "b1", "c1"])


@pytest.fixture(scope="module", params=["embedded", "kafka"])
def console(shared_cluster, request, tmp_path_factory):
    namespace, options = request.param, {}
    create_workloads(shared_cluster, namespace)
    if request.param == "kafka":
        options = {"kafka": request.getfixturevalue("kafka"), "services": KAFKA_PROCESSES}
    flags = "--metrics-interval=1s", "--settle=0s", "--rebalance", "--namespace-metrics"
    with TrimtabInstance(shared_cluster, *flags, **options) as trimtab, launch_browser() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        yield LiveConsole(shared_cluster, trimtab, page, namespace, tmp_path_factory.mktemp(f"screenshots-{namespace}"))


def test_pdb_is_reason_again_after_pause(console):
    console.wait_for_size_code("web", "pdb")
    console.set_paused("true")
    assert f"kubectl annotate namespace {console.namespace} {PAUSED}-" in console.wait_for_size_code("web", "paused")
    console.wait_for_metric(f'trimtab_namespace_blocked_workloads{{code="paused",namespace="{console.namespace}"}}')
    console.set_paused(None)
    console.wait_for_size_code("web", "pdb")
    output = run_trimtab("explain", f"{console.namespace}/web", f"--server={console.trimtab.url}", "-o", "json").stdout
    assert json.loads(output)["size"]["code"] == "pdb"


@pytest.mark.parametrize(
    ("name", "expected_code", "expected_text"),
    [
        ("capped", "max-allowed", "At risk: maxAllowed keeps"),
        ("floored", "min-allowed", "minAllowed keeps"),
        ("uncontrolled", "controlled-resources", "At risk: controlledResources leaves"),
        ("off", "container-off", "container mode Off"),
        ("deferred", "resize-pending", "(Deferred): "),
    ],
)
def test_size_status_names_cause(console, name, expected_code, expected_text):
    console.wait_for_size_code(name, expected_code)
    console.wait_for_text(f"/workloads/{console.namespace}/{name}", "main", expected_text)


def test_search_finds_deleted_pod_and_empty_workload(console):
    pod_name = console.cluster.api.list_active_pods(console.namespace, "app=off")[0]["metadata"]["name"]
    console.cluster.api.delete("Pod", pod_name, console.namespace)
    wait_until(lambda: console.cluster.api.get("Pod", pod_name, console.namespace) is None)
    console.wait_for_text(f"/workloads?q={pod_name}", "tbody", f"{console.namespace}/off")
    console.wait_for_text(f"/workloads?q=idle&namespace={console.namespace}", "tbody", "no pods")
    console.wait_for_text(f"/workloads?namespace={console.namespace}", "tbody", "early estimate")
    console.wait_for_text("/", "#freshness", "Serving")
    console.wait_for_metric(f'requests{{namespace="{console.namespace}",resource="cpu",total="requested"}}')


def test_failing_metrics_api_is_reported(console):
    console.cluster.metrics.is_failing = True
    try:
        text = console.wait_for_text("/", "#freshness", "failing since")
    finally:
        console.cluster.metrics.is_failing = False
    assert "install metrics-server" not in text
    assert "View is fresh" not in text
    console.wait_for_text("/", "header.top", "View is fresh")


def test_restart_keeps_usage_and_oom_kill(console):
    def fetch_usage_start_s():
        report = json.loads(console.trimtab.fetch_path(f"/api/workloads/{console.namespace}/uncontrolled"))
        return report["containers"][0]["series"][0]["usage"][0][0]

    pod_name = console.cluster.api.list_active_pods(console.namespace, "app=uncontrolled")[0]["metadata"]["name"]
    console.cluster.kubelet.inject_oom_kill(console.namespace, pod_name)
    path = f"/workloads/{console.namespace}/uncontrolled"
    console.wait_for_text(path, "#timeline", "OOM kill in")
    usage_start_s = fetch_usage_start_s()
    console.cluster.api.delete("Pod", pod_name, console.namespace)  # Its status would report the kill again.
    process = console.trimtab.processes.get("console") or console.trimtab.processes["trimtab"]
    process.stop()
    process.start()
    assert "OOM kill in" in console.wait_for_text(path, "#risks", "OOM-killed")
    assert fetch_usage_start_s() == pytest.approx(usage_start_s, abs=4)


def test_zone_outage_is_reported_until_it_ends(console):
    console.cluster.kubelet.fail_zone("zone-c")
    try:
        console.cluster.kubelet.wait_for_nodes(["c1", "c2"], is_up=False)
        assert "Zone zone-c is down" in console.wait_for_text("/", "main", "circuit breaker is open")
        assert "all recover" not in console.wait_for_text("/drill", "main", "down now")
        assert "does not tolerate" not in console.wait_for_text(
            f"/workloads/{console.namespace}/web", "#spread", "Pending"
        )
        console.wait_for_metric("trimtab_breaker_open 1")
    finally:
        console.cluster.kubelet.recover_zone("zone-c")
    assert "circuit breaker is open" not in console.wait_for_size_code("web", "pdb")


@pytest.mark.parametrize("fault", ["dry-run", "unreachable"])
def test_admission_is_not_serving(console, fault):
    """A second instance runs beside the first. Its webhook's URL has a loopback address on which it does not listen."""
    webhook_flags = f"--webhook-url=https://127.0.0.1:{reserve_port()}", "--webhook-host=127.0.0.2"
    flags = (*webhook_flags, "--dry-run") if fault == "dry-run" else webhook_flags
    options = {"services": ("watcher", "admission", "console"), "webhook": False}
    original = console.trimtab
    with TrimtabInstance(console.cluster, *flags, **options) as console.trimtab:
        try:
            console.wait_for_text("/", "#freshness", "Not serving" if fault == "dry-run" else "Registered")
            if fault == "unreachable":
                time.sleep(1)  # A creationTimestamp has whole seconds, and must be later than the registration.
                console.cluster.api.create(objects.build_pod("probe", console.namespace))
            assert "Serving" not in console.wait_for_text("/", "#freshness", "Not serving")
        finally:
            console.trimtab = original
