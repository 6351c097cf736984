"""Generates continuous work for Trimtab: changed VPA targets, topology skew and pod creations."""

import contextlib
import itertools
import random
import threading
import time

from tests.faults.invariant_checker import TEMPLATE_CPU, WorkloadExpectations, compute_skew, get_cpu_request, get_zone
from tests.faults.supervisor import TIMEOUT_S
from tests.harness import objects
from tests.harness.api import CONNECTION_ERRORS, HarnessApiError
from tests.harness.chart import CHART_DIRECTORY
from tests.harness.staging import add_nodes, wait_for_ready_pods

NAMESPACES = ("shop", "maps")  # one in each of two partitions
SPARE_NODES = ("spare1", "spare2")  # a quarter of all nodes
# High enough that the PDB of a small workload can be the stricter limit.
MAX_UNAVAILABLE_PERCENT = 34
STEADY_WORKLOADS = {f"steady-{namespace}": namespace for namespace in NAMESPACES}
"""The namespace by workload name. Each has one pod, so that every sample changes the recommender's state."""
_EXEMPT_ANNOTATION = {"trimtab.io/exempt": "true"}
_BACKOFF_CHECK_S = 55  # the shortest backoff lasts 60 s


def retry_api_call(function, *arguments, **options):
    """Call `function` until the API server accepts it. AlreadyExists means that an earlier attempt succeeded."""
    deadline_s = time.monotonic() + TIMEOUT_S
    while True:
        try:
            return function(*arguments, **options)
        except (HarnessApiError, *CONNECTION_ERRORS) as error:
            if "AlreadyExists" in str(error):
                return None
            if time.monotonic() > deadline_s:
                raise
            time.sleep(0.5)


def _build_fixed_cpu_policies(cpu):
    bounds = {"minAllowed": {"cpu": cpu}, "maxAllowed": {"cpu": cpu}}
    return [{"containerName": "*", "controlledResources": ["cpu"], **bounds}]


def build_memory_cap(maximum):
    """Return a ValidatingAdmissionPolicy and its binding, which deny any pod that requests over `maximum` of memory."""
    common_fields = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "memory-cap"}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    request = "quantity(container.resources.requests.memory)"
    expression = f"object.spec.containers.all(container, !{request}.isGreaterThan(quantity('{maximum}')))"
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": expression}]}
    binding = {"policyName": "memory-cap", "validationActions": ["Deny"]}
    return (
        common_fields | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        common_fields | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )


class WorkloadDriver:
    """Changes one workload at a time, only after Trimtab resolved the last change, so each disruption has one cause."""

    def __init__(
        self,
        name_prefix,
        namespace,
        replicas,
        *,
        mode=None,
        pdb_max_unavailable=None,
        restarts_on_resize=False,
        build_workload=objects.build_deployment,
    ):
        self._name_prefix, self._namespace, self._replicas = name_prefix, namespace, replicas
        self._mode, self._pdb_max_unavailable = mode, pdb_max_unavailable
        self._restarts_on_resize, self._build_workload = restarts_on_resize, build_workload
        self._name_suffixes = itertools.count(1)
        self.resolved_count = 0

    @property
    def namespace(self):
        return self._namespace

    @property
    def mode(self):
        return self._mode

    @property
    def kind(self):
        return self._objects[0]["kind"]

    def create_workload(self, cluster, checker):
        self._api, self._checker = cluster.api, checker
        self.name, self._has_backed_off = f"{self._name_prefix}{next(self._name_suffixes)}", False
        max_unavailable = min(
            max(1, self._replicas * MAX_UNAVAILABLE_PERCENT // 100), self._pdb_max_unavailable or self._replicas
        )
        self._expectations = checker.expectations_by_workload[self.name] = WorkloadExpectations(
            self._replicas, max_unavailable, self._restarts_on_resize
        )
        policy = [
            {"resourceName": "cpu", "restartPolicy": "RestartContainer" if self._restarts_on_resize else "NotRequired"}
        ]
        containers = [objects.build_container(cpu=TEMPLATE_CPU, resizePolicy=policy)]
        options = {
            "replicas": self._replicas,
            "containers": containers,
            "constraints": [objects.build_spread_constraint(self.name)],
        }
        self._objects = [self._build_workload(self.name, self._namespace, **options)]
        if self._pdb_max_unavailable:
            self._objects.append(
                objects.build_pdb(self.name, self._namespace, maxUnavailable=self._pdb_max_unavailable)
            )
        for item in self._objects:
            retry_api_call(self._api.create, item)

    def generate_steps(self, cluster, rng, stop_event):
        """Yield while waiting, and return once `stop_event` is set and the workload has converged."""
        while True:
            yield from self._yield_until(self._is_converged)
            if self._expectations.failed_open_s:
                yield from self._yield_until(lambda: time.time() > self._expectations.failed_open_s + _BACKOFF_CHECK_S)
                self._handle_backoff_end(cluster)
            elif stop_event.is_set():
                return
            else:
                if self._mode:
                    self._change_vpa_target(rng)
                else:
                    yield from self._create_skew(rng)
                yield from self._yield_until(self._is_converged)
                self.resolved_count += not self._expectations.failed_open_s

    def format_state(self):
        pods = self._checker.list_active_pods(self.name)
        pod_states = sorted(f"{get_zone(pod)}:{get_cpu_request(pod)}" for pod in pods)
        return f"{self.name} ({self._expectations.cpu or 'spread'}) has {pod_states}"

    def _is_converged(self):
        pods = self._checker.list_available_pods(self.name)
        has_all_replicas = len(pods) == len(self._checker.list_active_pods(self.name)) == self._replicas
        is_sized = all(self._expectations.cpu in (None, get_cpu_request(pod)) for pod in pods)
        return self._expectations.failed_open_s or (has_all_replicas and is_sized and compute_skew(pods) <= 1)

    def _change_vpa_target(self, rng):
        is_first_change = self._expectations.cpu is None
        self._expectations.cpu = rng.choice([cpu for cpu in ("200m", "300m", "400m") if cpu != self._expectations.cpu])
        self._expectations.allowed_disruptions = self._replicas
        vpa = objects.build_vpa(
            self.name,
            self._namespace,
            mode=self._mode,
            kind=self.kind,
            policies=_build_fixed_cpu_policies(self._expectations.cpu),
        )
        if is_first_change:
            self._objects.append(vpa)
            retry_api_call(self._api.create, vpa)
        else:
            retry_api_call(self._api.patch, vpa["kind"], self.name, self._namespace, {"spec": vpa["spec"]})

    def _create_skew(self, rng):
        """Scale up evenly, then scale down by deleting the pods of one zone."""
        self._expectations.allowed_disruptions = 0
        scaled_up_replicas, zone = self._replicas * 3 // 2, rng.choice("abc")
        retry_api_call(
            self._api.patch, "Deployment", self.name, self._namespace, {"spec": {"replicas": scaled_up_replicas}}
        )
        yield from self._yield_until(lambda: len(self._checker.list_available_pods(self.name)) == scaled_up_replicas)
        low_cost_patch = {"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1"}}}
        for pod in self._checker.list_active_pods(self.name):
            if get_zone(pod) == zone:
                retry_api_call(self._api.patch, "Pod", pod["metadata"]["name"], self._namespace, low_cost_patch)
        self._expectations.allowed_disruptions = self._replicas // 3
        retry_api_call(
            self._api.patch, "Deployment", self.name, self._namespace, {"spec": {"replicas": self._replicas}}
        )
        yield from self._yield_until(lambda: len(self._checker.list_active_pods(self.name)) <= self._replicas)

    def _handle_backoff_end(self, cluster):
        """Allow one more eviction after the first backoff. A second would outlast the run, so replace the workload."""
        if not self._has_backed_off:
            self._expectations.allowed_disruptions += 1
            self._has_backed_off, self._expectations.failed_open_s = True, None
            return
        for item in self._objects:
            retry_api_call(self._api.delete, item["kind"], self.name, self._namespace)
        self.create_workload(cluster, self._checker)

    @staticmethod
    def _yield_until(check):
        while not check():
            yield


def build_workload_drivers(is_small):
    shop, maps = NAMESPACES
    if is_small:
        return [WorkloadDriver("web", shop, 3, mode="Recreate"), WorkloadDriver("skewed", maps, 6)]
    return [
        WorkloadDriver("web", shop, 4, mode="Recreate"),
        WorkloadDriver("guarded", maps, 6, mode="Recreate", pdb_max_unavailable=1),
        WorkloadDriver("db", shop, 3, mode="Recreate", build_workload=objects.build_stateful_set),
        WorkloadDriver("jvm", maps, 6, mode="InPlaceOrRecreate", pdb_max_unavailable=1, restarts_on_resize=True),
        WorkloadDriver("cache", shop, 3, mode="InPlaceOrRecreate"),
        WorkloadDriver("skewed", maps, 6),
    ]


class Churn:
    def __init__(self, cluster, checker, drivers, seed):
        self._cluster, self._api, self._checker, self.drivers = cluster, cluster.api, checker, drivers
        self._seed = seed
        self._stop_event, self._close_event = threading.Event(), threading.Event()
        self._threads = {}
        self.created_pod_count = 0
        self.violations = []

    def __enter__(self):
        cluster = self._cluster
        for crd in (CHART_DIRECTORY / "crds").iterdir():
            cluster.apply_file(crd)
        cluster.metrics.install()
        self._api.create(
            *map(objects.build_namespace, ("trimtab", *NAMESPACES)),
            objects.build_namespace("vault", annotations=_EXEMPT_ANNOTATION),
        )
        spare_nodes = [
            objects.build_node(name, None, taints=[{"key": "spare", "effect": "NoSchedule"}]) for name in SPARE_NODES
        ]
        add_nodes(
            cluster,
            *(objects.build_node(f"{zone}{number}", f"zone-{zone}", cpu="16") for zone in "abc" for number in (1, 2)),
            *spare_nodes,
        )
        self._create_static_workloads()
        for namespace in (*NAMESPACES, "vault"):
            cluster.metrics.set_usage(
                namespace, cpu=lambda time_s: f"{random.Random(time_s).randrange(20, 90)}m", memory="64Mi"
            )
            cluster.kubelet.set_behaviour(namespace, ready_delay_s=2.0, stop_delay_s=0.3)
        for driver in self.drivers:
            driver.create_workload(cluster, self._checker)
        return self

    def __exit__(self, *_):
        self._close_event.set()

    def start(self):
        for index, driver in enumerate(self.drivers):
            self._start_thread(
                driver, driver.generate_steps(self._cluster, random.Random(f"{self._seed}/{index}"), self._stop_event)
            )
        self._start_thread(None, self._create_pods())

    def wait_for_convergence(self):
        """Stop making changes, and wait until every workload has converged."""
        self._stop_event.set()
        deadline_s = time.monotonic() + TIMEOUT_S
        for driver in self.drivers:
            self._threads[driver].join(deadline_s - time.monotonic())
            if self._threads[driver].is_alive():
                self.violations.append(f"not converged: {driver.format_state()}")

    def _create_static_workloads(self):
        """Create the steady workloads and three protected ones: two undersized, and one with all pods in one zone."""
        shop, maps = NAMESPACES
        exempt_deployment = objects.build_deployment("exempt", shop, replicas=2)
        exempt_deployment["metadata"]["annotations"] = _EXEMPT_ANNOTATION
        self._api.create(exempt_deployment, objects.build_deployment("vault", "vault", replicas=2))
        for name, namespace in (("exempt", shop), ("vault", "vault")):
            self._api.create(objects.build_vpa(name, namespace, policies=_build_fixed_cpu_policies("300m")))
        empty_dir_options = {
            "volumes": [{"name": "scratch", "emptyDir": {}}],
            "constraints": [objects.build_spread_constraint("local")],
        }
        self._api.create(objects.build_deployment("local", maps, replicas=2, nodeName="a1", **empty_dir_options))
        for name, namespace in STEADY_WORKLOADS.items():
            self._api.create(objects.build_deployment(name, namespace))
        for name, namespace in STEADY_WORKLOADS.items():
            wait_for_ready_pods(self._cluster, namespace, name, 1)

    def _create_pods(self):
        """Create pods through the webhook. A creation may fail only because the API server is down."""
        for number in itertools.count():
            name, namespace = f"canary-{number}", NAMESPACES[number % 2]
            try:
                self._api.create(objects.build_pod(name, namespace))
                self.created_pod_count += 1
            except HarnessApiError as error:
                if "webhook" in str(error) or error.status in (400, 422):
                    self.violations.append(f"admission: {error}")
            except CONNECTION_ERRORS:
                pass
            yield from range(8)
            with contextlib.suppress(HarnessApiError, *CONNECTION_ERRORS):
                self._api.delete("Pod", name, namespace)

    def _start_thread(self, key, steps):
        def run_steps():
            try:
                for _ in steps:
                    if self._close_event.wait(0.25):
                        return
            except Exception as error:
                self.violations.append(f"harness: a churn thread failed: {error!r}")

        self._threads[key] = threading.Thread(target=run_steps, daemon=True)
        self._threads[key].start()
