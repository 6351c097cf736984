"""Trimtab's processes, restarted whenever they exit, as a kubelet would."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
from collections import Counter

from tests.harness.processes import fetch_url
from tests.harness.product import TrimtabInstance
from tests.harness.waiting import wait_until

TIMEOUT_S = 300
"""The timeout of every wait in a soak. It is long, so that machine load causes no failures."""
MAX_MEMORY_GROWTH = 1.5
"""The maximum ratio of a process's resident memory to its resident memory when it first became ready."""
_SKEWED_CLOCK_SCRIPT = (
    "import time; now = time.time; time.time = lambda: now() + {}; from trimtab_cli.main import main; main()"
)
_EXPECTED_EXIT_CODES = (0, 2, -signal.SIGKILL, -signal.SIGTERM)  # 2: a reported startup error


class Supervisor(TrimtabInstance):
    """`layout` maps each process name to its services. Half of the processes get their token from an exec plugin."""

    log_line_count = 15

    def __init__(self, cluster, proxy, layout, *flags, **options):
        super().__init__(cluster, *flags, **options)
        self._proxy, self.layout = proxy, layout
        self._lock = threading.RLock()
        self._restart_block_counts = Counter()
        self._close_event = threading.Event()
        self._initial_bytes = {}
        self.peak_bytes = Counter()
        self.violations = []
        self.on_kill_or_suspend = lambda: None
        """Called before a process is killed or suspended."""

    def open(self):
        self.store = self.store or self.directory / "store"
        # The temporary files of a killed process are then removed with `directory`.
        self._env = (self._env or {}) | {"TMPDIR": str(self.directory)}
        for index, (name, services) in enumerate(self.layout.items()):
            self.add_service(
                services, name, f"--kubeconfig={self._write_kubeconfig(name, uses_exec_plugin=index % 2 == 0)}"
            )
        self._commands = {name: process.command for name, process in self.processes.items()}
        self.renew_tokens()
        thread = threading.Thread(target=self._supervise_processes, daemon=True)
        thread.start()
        self.cleanup.callback(thread.join)
        self.cleanup.callback(self._close_event.set)

    def list_process_names(self, service):
        return [name for name, services in self.layout.items() if service in services.split() or not services]

    def read_gauge(self, name, series):
        lines = (fetch_url(f"{self.urls[name]}/metrics") or "").splitlines()
        return next((float(line.rpartition(" ")[2]) for line in lines if line.startswith(series)), 0.0)

    def wait_for_leader(self, service):
        return self._wait_for_nonzero_gauge(service, "trimtab_leader")

    def wait_for_partition_owner(self, service):
        """Return the name of a process that has partitions of `service` assigned."""
        return self._wait_for_nonzero_gauge(service, "trimtab_partitions")

    def wait_until_ready(self, *names):
        for name in names or self.layout:
            probe = self.processes[name].readiness_probe
            wait_until(
                lambda probe=probe: self.violations or probe(),
                TIMEOUT_S,
                description=f"{name} is ready",
                interval_s=0.5,
            )
            assert not self.violations, self.format_logs()
            with self._lock:
                self._initial_bytes.setdefault(name, self._read_resident_bytes(name))

    def kill(self, name):
        self.on_kill_or_suspend()
        with self._lock:
            self.processes[name].kill()

    def suspend(self, name):
        self.on_kill_or_suspend()
        self.processes[name].suspend()

    @contextlib.contextmanager
    def stop_temporarily(self, *names, is_graceful=False):
        """Keep the processes `names` stopped within the context: by SIGTERM if `is_graceful`, else by SIGKILL."""
        with self._lock:
            self._restart_block_counts.update(names)
        if not is_graceful:
            self.on_kill_or_suspend()
        try:
            for name in names:
                process = self.processes[name]
                self._check_exit_code(name, process.stop(TIMEOUT_S) if is_graceful else process.kill())
            yield
        finally:
            with self._lock:
                self._restart_block_counts.subtract(names)

    @contextlib.contextmanager
    def suspend_temporarily(self, name):
        self.suspend(name)
        try:
            yield
        finally:
            self.processes[name].resume()

    @contextlib.contextmanager
    def skew_clock(self, name, skew_s):
        """Run process `name` with its wall clock offset by `skew_s` within the context."""
        process = self.processes[name]
        with self.stop_temporarily(name, is_graceful=True):
            process.command = [sys.executable, "-c", _SKEWED_CLOCK_SCRIPT.format(skew_s), *self._commands[name][1:]]
        try:
            wait_until(
                lambda: self.fetch_path("/healthz", name), TIMEOUT_S, description=f"{name} is running", interval_s=0.5
            )
            yield
        finally:
            with self.stop_temporarily(name):
                process.command = self._commands[name]

    def renew_tokens(self):
        """Issue new tokens, and invalidate the previous ones immediately."""
        generation = self._proxy.token_generation + 1
        for name in self.layout:
            token = f"{name}.{generation}"
            credential = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
            for suffix, content in (("token", token), ("json", json.dumps(credential | {"status": {"token": token}}))):
                (self.directory / "new").write_text(content)
                (self.directory / "new").replace(self.directory / f"{name}.{suffix}")
        self._proxy.token_generation = generation

    def list_violations(self):
        crashed_names = [name for name, process in self.processes.items() if "Traceback" in process.log]
        leaking_names = [
            name
            for name, size_bytes in self._initial_bytes.items()
            if self.peak_bytes[name] > MAX_MEMORY_GROWTH * size_bytes > 0
        ]
        return [
            *self.violations,
            *(f"crash: {name} logged a traceback" for name in crashed_names),
            *(
                f"memory: {name} grew from {self._initial_bytes[name]} to {self.peak_bytes[name]} bytes"
                for name in leaking_names
            ),
        ]

    def _wait_for_nonzero_gauge(self, service, metric):
        def find_process_name():
            return next(
                (
                    name
                    for name in self.list_process_names(service)
                    if self.read_gauge(name, f'{metric}{{component="{service}"}}')
                ),
                None,
            )

        return wait_until(
            find_process_name, TIMEOUT_S, description=f"a {service} process reports a nonzero {metric}", interval_s=0.5
        )

    def _write_kubeconfig(self, name, uses_exec_plugin):
        command = {"command": "cat", "args": [str(self.directory / f"{name}.json")]}
        exec_user = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", **command}}
        user = exec_user if uses_exec_plugin else {"tokenFile": str(self.directory / f"{name}.token")}
        file = self._cluster.write_kubeconfig(user=user)
        file.write_text(file.read_text().replace(self._cluster.url, self._proxy.url))
        return file

    def _supervise_processes(self):
        while not self._close_event.wait(0.5):
            for name, process in self.processes.items():
                with self._lock:
                    if process.is_alive:
                        self.peak_bytes[name] = max(self.peak_bytes[name], self._read_resident_bytes(name))
                    elif not self._restart_block_counts[name]:
                        self._check_exit_code(name, process.popen and process.popen.returncode)
                        process.start(wait=False)

    def _check_exit_code(self, name, exit_code):
        if exit_code is not None and exit_code not in _EXPECTED_EXIT_CODES:
            self.violations.append(f"crash: {name} exited with {exit_code}")

    def _read_resident_bytes(self, name):
        pid = self.processes[name].pid
        with contextlib.suppress(OSError, StopIteration), open(f"/proc/{pid}/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmRSS"))
        return int(subprocess.run(["ps", "-o", "rss=", "-p", str(pid)], capture_output=True).stdout or 0) * 1024
