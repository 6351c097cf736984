"""A temporary Kubernetes control plane: real etcd, API server, scheduler and controllers."""

import base64
import contextlib
import json
import secrets
import subprocess

import trustme
import yaml

from tests.harness import audit
from tests.harness.api import CONNECTION_ERRORS, HarnessApiClient, HarnessApiError, build_api_path
from tests.harness.kubelet import FakeKubelet
from tests.harness.metrics_api import FakeMetricsApi
from tests.harness.processes import Component, build_clean_environment, fetch_url, reserve_port
from tests.harness.programs import KUBERNETES_VERSION, ensure_program
from tests.harness.waiting import wait_until

CONTROLLERS = (
    "deployment,replicaset,replicationcontroller,statefulset,daemonset,job,cronjob,disruption,resourcequota,"
    "garbagecollector,podgc,namespace,serviceaccount,nodelifecycle,taint-eviction-controller,"
    "persistentvolume-binder,pvc-protection,pv-protection"
)
# With `runs_hpa`: the HPA controller reacts every second, and also counts pods that have just started.
HPA_FLAGS = (
    "--controllers=horizontalpodautoscaling",
    "--horizontal-pod-autoscaler-sync-period=1s",
    "--horizontal-pod-autoscaler-downscale-stabilization=2s",
    "--horizontal-pod-autoscaler-cpu-initialization-period=0s",
    "--horizontal-pod-autoscaler-initial-readiness-delay=0s",
)
API_SERVICE_IP = "10.96.0.1"  # The cluster IP of the `kubernetes` Service.
# The processes are short-lived, so trade memory for less CPU time in garbage collection.
GO_ENVIRONMENT = {"GOGC": "400"}


class ControlPlane(Component):
    """The control plane's processes, with clients and fakes.

    api         a cluster-admin client, as user `harness`
    kubeconfig  a cluster-admin kubeconfig, as user `trimtab`, so that `audit` distinguishes the product from the test
    kubelet     the fake of every node's kubelet
    metrics     the fake of metrics.k8s.io, absent from the cluster until `metrics.install()`
    etcd, apiserver, scheduler, controller_manager    processes to stop, start, kill, suspend or resume
    """

    def __init__(self, *, ready_delay_s=0.0, apiserver_flags=(), runs_hpa=False):
        self._runs_hpa = runs_hpa
        self._ready_delay_s = ready_delay_s
        self._apiserver_flags = apiserver_flags

    def open(self):
        self.port = reserve_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self._write_credentials()
        self.api = self.create_client(self.tokens["harness"])
        self.kubeconfig = self.write_kubeconfig(self.tokens["trimtab"])
        self.audit = audit.AuditLog(self.directory / "audit.jsonl")
        self._add_etcd_and_apiserver()
        self.scheduler = self._add_controller("scheduler")
        self.controller_manager = self._add_controller(
            "controller-manager",
            f"--controllers={CONTROLLERS}",
            "--node-monitor-grace-period=1h",
            "--node-monitor-period=1s",
            "--pvclaimbinder-sync-period=1s",
            f"--flex-volume-plugin-dir={self.directory / 'flex'}",
            *(HPA_FLAGS if self._runs_hpa else ()),
        )
        self.start()
        wait_until(lambda: self.api.get("ServiceAccount", "default", "default"), 120)
        self.kubelet = self.cleanup.enter_context(
            FakeKubelet(self.create_client(self.tokens["kubelet"]), self._ready_delay_s)
        )
        self.metrics = self.cleanup.enter_context(FakeMetricsApi(self.api, self.kubelet, self.certificate))

    def start(self):
        for process in (self.etcd, self.apiserver):
            if not process.is_alive:
                process.start()
        super().start()

    def create_client(self, token):
        return HarnessApiClient(self.port, self.ca_file, token)

    def create_token(self, service_account, namespace, lifetime_s=3600):
        request = {"spec": {"expirationSeconds": lifetime_s}}
        url = build_api_path("ServiceAccount", service_account, namespace, "token")
        return self.api.request("POST", url, request)["status"]["token"]

    def write_kubeconfig(self, token=None, *, user=None, namespace="default"):
        """Write a kubeconfig for `token`, or for a whole `user` entry such as an exec plugin, and return its path."""
        ca_data = base64.b64encode(self.ca.cert_pem.bytes()).decode()
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority-data": ca_data}}],
            "users": [{"name": "test", "user": user or {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "current-context": "test",
        }
        file = self.directory / f"kubeconfig-{secrets.token_hex(4)}"
        file.touch(0o600)
        file.write_text(json.dumps(config))
        return file

    def apply_file(self, file):
        """Create every object of a YAML file, such as a CRD."""
        self.api.create(*filter(None, yaml.safe_load_all(file.read_text())))

    def run_kubectl(self, *arguments, stdin=None):
        return self.run_program("kubectl", *arguments, stdin=stdin).stdout

    def run_program(self, name, *arguments, stdin=None):
        """Run kubectl or helm against this cluster, as user `harness`."""
        environment = build_clean_environment() | {
            "KUBECONFIG": str(self.write_kubeconfig(self.tokens["harness"])),
            "KUBECACHEDIR": str(self.directory / "cache"),
        }
        command = [ensure_program(name), *map(str, arguments)]
        result = subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True, timeout=180)
        assert result.returncode == 0, f"{name} {arguments} failed: {result.stderr}"
        return result

    @contextlib.contextmanager
    def suspend_scheduler(self):
        """Stop the scheduler within the context, so that a test can bind new pods itself. Contexts may nest."""
        was_running = self.scheduler.is_alive
        self.scheduler.kill()
        try:
            yield
        finally:
            if was_running:
                self.scheduler.start()

    def _write_credentials(self):
        self.ca = trustme.CA()
        self.ca_file = self.directory / "ca.pem"
        self.ca.cert_pem.write_to_path(self.ca_file)
        self.certificate = self.ca.issue_cert("127.0.0.1", "localhost", API_SERVICE_IP)
        self.certificate.private_key_and_cert_chain_pem.write_to_path(self.directory / "server.pem")
        trustme.CA().private_key_pem.write_to_path(self.directory / "accounts.key")
        users = ["harness", "trimtab", "kubelet", "scheduler", "controller-manager"]
        self.tokens = {user: secrets.token_hex(16) for user in users}
        token_lines = (f"{token},{user},{user},system:masters\n" for user, token in self.tokens.items())
        (self.directory / "tokens.csv").write_text("".join(token_lines))
        (self.directory / "audit-policy.json").write_text(json.dumps(audit.AUDIT_POLICY))

    def _add_etcd_and_apiserver(self):
        client_url, peer_url = (f"http://127.0.0.1:{reserve_port()}" for _ in range(2))
        etcd = [
            ensure_program("etcd"),
            "--data-dir=etcd",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--heartbeat-interval=50",
            "--election-timeout=250",
            "--unsafe-no-fsync",
        ]
        self.etcd = self.add_process(
            "etcd", etcd, env=GO_ENVIRONMENT, readiness_probe=lambda: fetch_url(f"{client_url}/health")
        )
        apiserver = [
            ensure_program("kube-apiserver"),
            f"--etcd-servers={client_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            f"--service-account-issuer={self.url}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--audit-policy-file=audit-policy.json",
            "--audit-log-path=audit.jsonl",
            "--audit-log-maxsize=10000",
            # This feature needs a newer etcd, and fills the log without one.
            *(["--feature-gates=SizeBasedListCostEstimate=false"] if KUBERNETES_VERSION >= (1, 34) else []),
            *self._apiserver_flags,
        ]
        self.apiserver = self.add_process(
            "apiserver", apiserver, env=GO_ENVIRONMENT, readiness_probe=self._is_api_ready
        )

    def _add_controller(self, name, *flags):
        command = [
            ensure_program(f"kube-{name}"),
            f"--kubeconfig={self.write_kubeconfig(self.tokens[name])}",
            "--secure-port=0",
            "--bind-address=127.0.0.1",
            "--leader-elect=false",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
            *flags,
        ]
        return self.add_process(name, command, env=GO_ENVIRONMENT)

    def _is_api_ready(self):
        with contextlib.suppress(HarnessApiError, *CONNECTION_ERRORS):
            return self.api.request("GET", "/readyz")
        return False
