"""The Helm chart: rendered, installed, and with its pods run as local processes."""

import base64
import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from tests.harness import objects
from tests.harness.processes import Component, build_clean_environment, fetch_url, reserve_port
from tests.harness.product import TRIMTAB_EXECUTABLE, run_trimtab
from tests.harness.programs import ensure_program
from tests.harness.waiting import wait_until

ROOT = Path(__file__).parents[2]
CHART_DIRECTORY = ROOT / "deploy/helm/trimtab"
NAMESPACE = "trimtab"
RELEASE_LABEL = "app.kubernetes.io/instance=trimtab"
RESTRICTED_LABELS = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


def render_chart(**values):
    """Return the chart's objects. Raise ValueError with Helm's message if it rejects `values`."""
    command = [ensure_program("helm"), "template", "trimtab", CHART_DIRECTORY, f"--namespace={NAMESPACE}", "--values=-"]
    result = subprocess.run(
        command, input=json.dumps(values), env=build_clean_environment(), capture_output=True, text=True
    )
    if result.returncode:
        raise ValueError(result.stderr)
    return list(filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader)))


def install_chart(cluster, helm_program="helm", **values):
    """Install or upgrade, in a namespace under the `restricted` profile. Fail on any API server warning."""
    if not cluster.api.get("Namespace", NAMESPACE):
        cluster.api.create(objects.build_namespace(NAMESPACE, labels=RESTRICTED_LABELS))
    arguments = [
        "upgrade",
        "--install",
        "trimtab",
        CHART_DIRECTORY,
        f"--namespace={NAMESPACE}",
        "--reset-values",
        "--values=-",
    ]
    assert cluster.run_program(helm_program, *arguments, stdin=json.dumps(values)).stderr == ""


@contextlib.contextmanager
def run_hook_job(cluster):
    """Run the pod of the next hook locally, with its arguments and token. Yield a future of its standard output."""

    def run_hook_pod():
        def list_running_pods():
            pods = cluster.api.list_active_pods(NAMESPACE, "app.kubernetes.io/component=end-surges")
            return [pod for pod in pods if pod["status"]["phase"] == "Running"]

        (pod,) = wait_until(list_running_pods)
        kubeconfig = cluster.write_kubeconfig(cluster.create_token(pod["spec"]["serviceAccountName"], NAMESPACE))
        result = run_trimtab(*pod["spec"]["containers"][0]["args"], env={"KUBECONFIG": str(kubeconfig)})
        cluster.kubelet.complete_pod(NAMESPACE, pod["metadata"]["name"])
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_hook_pod)
        yield future
        future.result()


def get_pod_spec(workload):
    spec = workload["spec"]
    return spec.get("jobTemplate", workload)["spec"]["template"]["spec"]


class ChartPods(Component):
    """Runs each installed workload's container locally, with its arguments, environment, files and token.

    Only what a container runtime would provide differs: mount points become directories, and addresses loopback ones.
    Install with `webhook={"port": reserve_port()}`.
    """

    log_line_count = 25

    def __init__(self, cluster, kind="Deployment", wait=True):
        self._cluster, self._api, self._kind, self._should_wait = cluster, cluster.api, kind, wait
        self.urls = {}

    def open(self):
        if self._api.get("Service", "trimtab-webhook", NAMESPACE):
            loopback_spec = {"type": "ExternalName", "externalName": "localhost", "clusterIP": None, "clusterIPs": None}
            self._api.patch("Service", "trimtab-webhook", NAMESPACE, {"spec": loopback_spec})
        for workload in self._api.list(self._kind, NAMESPACE, RELEASE_LABEL):
            self._add_pod(workload["metadata"]["name"], get_pod_spec(workload)).start(wait=False)
        for process in self.processes.values() if self._should_wait else []:
            process.wait_until_ready()

    def _add_pod(self, name, spec):
        (container,) = spec["containers"]
        address = f"127.0.0.1:{reserve_port()}"
        self.urls[name] = f"http://{address}"
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        mounts = {
            mount["mountPath"]: self._materialize_volume(name, volumes[mount["name"]])
            for mount in container["volumeMounts"]
        }
        arguments = [_rewrite_argument(argument, {"0.0.0.0:8080": address} | mounts) for argument in container["args"]]
        env = self._build_environment(container) | {"TMPDIR": mounts["/tmp"], "TRIMTAB_WEBHOOK_HOST": "127.0.0.1"}
        if spec["automountServiceAccountToken"]:
            token = self._cluster.create_token(spec["serviceAccountName"], NAMESPACE)
            env["KUBECONFIG"] = str(self._cluster.write_kubeconfig(token))
        probe_url = self.urls[name] + container["readinessProbe"]["httpGet"]["path"]
        return self.add_process(
            name, [TRIMTAB_EXECUTABLE, *arguments], env=env, readiness_probe=lambda: fetch_url(probe_url)
        )

    def _materialize_volume(self, pod, volume):
        directory = self.directory / pod / volume["name"]
        directory.mkdir(parents=True)
        files = self._read_secret(volume["secret"]["secretName"]) if "secret" in volume else {}
        if "configMap" in volume:
            files = self._api.get("ConfigMap", volume["configMap"]["name"], NAMESPACE)["data"]
        for name, text in files.items():
            (directory / name).write_text(text)
        return str(directory)

    def _build_environment(self, container):
        env = {}
        for source in container.get("envFrom", []):
            env |= self._read_secret(source["secretRef"]["name"])
        for entry in container.get("env", []):
            reference = entry.get("valueFrom", {}).get("secretKeyRef")
            env[entry["name"]] = self._read_secret(reference["name"])[reference["key"]] if reference else entry["value"]
        return env

    def _read_secret(self, name):
        data = self._api.get("Secret", name, NAMESPACE)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}


def _rewrite_argument(argument, replacements):
    flag, _, value = argument.partition("=")
    prefix = next((prefix for prefix in replacements if value.startswith(prefix)), None)
    return f"{flag}={replacements[prefix]}{value.removeprefix(prefix)}" if prefix else argument
