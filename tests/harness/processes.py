"""Child processes that can be stopped, suspended and restarted, and that never outlive their parent."""

import contextlib
import fcntl
import functools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from tests.harness.programs import CACHE_DIRECTORY
from tests.harness.waiting import wait_until

EXCLUDED_ENV_PREFIXES = ("TRIMTAB_", "KUBERNETES_", "HELM_", "AWS_", "AZURE_", "GOOGLE_", "ETCD_", "COMPOSE_")
open_components = []
"""The open components, whose logs are attached to the report of a failing test."""
_port_locks = []
_direct_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def build_clean_environment():
    """Return this process's environment without the variables that could select a developer's cluster or cloud."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("TRIMTAB_TEST_") or not name.startswith(EXCLUDED_ENV_PREFIXES)
    }
    return environment | {"KUBECONFIG": str(CACHE_DIRECTORY / "no-kubeconfig")}


def reserve_port():
    """Return a loopback port that is reserved for the lifetime of this process, even while its server is down.

    The port is below the kernel's ephemeral range, and a file lock excludes other test workers.
    """
    (CACHE_DIRECTORY / "ports").mkdir(parents=True, exist_ok=True)
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        lock_fd = os.open(CACHE_DIRECTORY / "ports" / str(port), os.O_CREAT | os.O_WRONLY, 0o600)
        try:
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            os.close(lock_fd)
        else:
            _port_locks.append(lock_fd)
            return port


def fetch_url(url, timeout_s=5):
    """Return the response body, or None if the request fails."""
    try:
        with _direct_opener.open(url, timeout=timeout_s) as response:
            return response.read().decode()
    except OSError:
        return None


@functools.cache
def _get_reaper():
    command = [sys.executable, "-IS", Path(__file__).with_name("reaper.py")]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
    )


def _notify_reaper(line):
    _get_reaper().stdin.write(f"{line}\n".encode())


class ChildProcess:
    """One program and its log. `readiness_probe` returns whether the program is ready."""

    def __init__(self, name, command, directory, *, env=None, readiness_probe=None):
        self.name = name
        self.command = [str(argument) for argument in command]
        self.directory = directory
        self.env = env or {}
        self.readiness_probe = readiness_probe
        self.log_path = directory / f"{name}.log"
        self.popen = None

    @property
    def pid(self):
        return self.popen.pid

    @property
    def is_alive(self):
        return self.popen is not None and self.popen.poll() is None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def read_log_tail(self, line_count=40):
        return "\n".join(line[:1000] for line in self.log.splitlines()[-line_count:])

    def start(self, wait=True):
        assert not self.is_alive, f"{self.name} is already running"
        self.kill()
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                cwd=self.directory,
                env=build_clean_environment() | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        _notify_reaper(f"+{self.pid}")
        if wait:
            self.wait_until_ready()
        return self

    def wait_until_ready(self, timeout_s=180):
        def is_serving():
            if not self.is_alive:
                raise RuntimeError(f"{self.name} exited with {self.popen.returncode}:\n{self.read_log_tail()}")
            assert self.readiness_probe is None or self.readiness_probe(), self.read_log_tail(10)
            return True

        wait_until(is_serving, timeout_s, description=f"{self.name} is ready")

    def wait(self, timeout_s=60):
        """Wait for the process to exit, and return its exit code."""
        exit_code = self.popen.wait(timeout_s)
        _notify_reaper(f"-{self.pid}")
        return exit_code

    def stop(self, timeout_s=30):
        """Send SIGTERM, then SIGKILL after `timeout_s`, and return the exit code."""
        self._send_signal(signal.SIGTERM)
        self.resume()
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self.popen:
                self.wait(timeout_s)
        return self.kill()

    def kill(self):
        self._send_signal(signal.SIGKILL)
        return self.wait() if self.popen else None

    def restart(self, wait=True):
        self.kill()
        return self.start(wait)

    def suspend(self):
        self._send_signal(signal.SIGSTOP)

    def resume(self):
        self._send_signal(signal.SIGCONT)

    def _send_signal(self, signal_number):
        if self.is_alive:
            os.killpg(self.pid, signal_number)


class Component:
    """A context manager for a set of processes and their temporary directory. Subclasses implement `open`."""

    log_line_count = 3
    """How many lines of each process's log a failure report includes."""

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix=f"trimtab-{type(self).__name__.lower()}-"))
        self.processes = {}
        self.cleanup = contextlib.ExitStack()
        _notify_reaper(f"+{self.directory}")
        open_components.append(self)
        try:
            self.open()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, error_type, error, traceback):
        open_components.remove(self)
        if isinstance(error, Exception):
            error.add_note(self.format_logs())
        try:
            self.cleanup.close()
        finally:
            for process in reversed(self.processes.values()):
                process.kill()
            shutil.rmtree(self.directory, ignore_errors=True)
            _notify_reaper(f"-{self.directory}")

    def open(self):
        raise NotImplementedError

    def add_process(self, name, command, **options):
        self.processes[name] = ChildProcess(name, command, self.directory, **options)
        return self.processes[name]

    def format_logs(self):
        return "\n".join(
            f"--- {name}\n{process.read_log_tail(self.log_line_count)}" for name, process in self.processes.items()
        )

    def start(self):
        """Start every process that is not running, with its previous ports and data."""
        stopped_processes = [process for process in self.processes.values() if not process.is_alive]
        for process in stopped_processes:
            process.start(wait=False)
        for process in stopped_processes:
            process.wait_until_ready()

    def stop(self):
        for process in reversed(self.processes.values()):
            process.stop()

    def kill(self):
        for process in reversed(self.processes.values()):
            process.kill()

    def suspend(self):
        for process in self.processes.values():
            process.suspend()

    def resume(self):
        for process in self.processes.values():
            process.resume()
