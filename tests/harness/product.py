"""Trimtab itself, started as users start it."""

import subprocess
import sys
from pathlib import Path

from tests.harness.kafka import generate_topic_prefix
from tests.harness.processes import Component, build_clean_environment, fetch_url, reserve_port

TRIMTAB_EXECUTABLE = str(Path(sys.executable).with_name("trimtab"))
SERVICES = ("watcher", "recommender", "updater", "topology", "evictor", "admission", "reporter", "console")


def run_trimtab(*arguments, stdin=None, env=None, timeout_s=120):
    """Run one command to completion, and return the CompletedProcess."""
    command, environment = [TRIMTAB_EXECUTABLE, *map(str, arguments)], build_clean_environment() | (env or {})
    return subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True, timeout=timeout_s)


class TrimtabInstance(Component):
    """`trimtab run FLAGS` against a ControlPlane: in one process, or with `kafka`, in one process per service.

    services   what to run; on Kafka, an entry such as "updater topology" shares one process
    webhook    whether admission serves and registers its webhook
    processes  by service, or "trimtab" when embedded; each can be stopped, killed, suspended and restarted
    """

    log_line_count = 40

    def __init__(self, cluster, *flags, kafka=None, services=SERVICES, webhook=True, store=None, env=None, wait=True):
        self._cluster, self._flags, self._kafka, self._services = cluster, flags, kafka, services
        self._has_webhook, self._env, self._should_wait = webhook, env, wait
        self.store = store
        self.topic_prefix = generate_topic_prefix()
        self.urls = {}

    def open(self):
        self.store = self.store or self.directory / "store"
        if self._kafka:
            for service in self._services:
                self.add_service(service)
        else:
            self.add_service("" if self._services == SERVICES else " ".join(self._services), "trimtab")
        for process in self.processes.values():
            process.start(wait=False)
        for process in self.processes.values() if self._should_wait else []:
            process.wait_until_ready()

    def add_service(self, services, name=None, *flags):
        """Add a process, such as a standby, without starting it."""
        name, listen_address = name or services, f"127.0.0.1:{reserve_port()}"
        self.urls[name] = f"http://{listen_address}"
        command = [TRIMTAB_EXECUTABLE, "run", *services.split(), f"--listen={listen_address}", f"--store={self.store}"]
        command.append(f"--kubeconfig={self._cluster.kubeconfig}")
        if self._kafka:
            command += [f"--kafka={self._kafka.address}", f"--topic-prefix={self.topic_prefix}"]
        if self._has_webhook and (not services or "admission" in services):
            command.append(f"--webhook-url=https://127.0.0.1:{reserve_port()}")
        return self.add_process(
            name,
            [*command, *self._flags, *flags],
            env=self._env,
            readiness_probe=lambda: self.fetch_path("/readyz", name) is not None,
        )

    @property
    def url(self):
        """The console's base URL."""
        return next((url for name, url in self.urls.items() if "console" in name), None) or self.urls["trimtab"]

    def fetch_path(self, path, name=None):
        """Return the body that process `name` serves at `path`, or None if the request fails."""
        return fetch_url((self.urls[name] if name else self.url) + path)
