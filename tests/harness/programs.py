"""Pinned programs from conda-forge and Maven Central, cached outside the checkout.

`python -m tests.harness.programs` fetches them all before a test run.
`TRIMTAB_TEST_KUBERNETES` selects the minor version of Kubernetes, such as `1.30`. The default is the newest.
"""

import asyncio
import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trimtab-tests"
KAFKA_VERSION = "4.1.1"
KUBERNETES_RELEASES = {"1.30": "1.30.3", "1.33": "1.33.4", "1.34": "1.34.3"}


def get_kubernetes_release():
    """Return the pinned patch release of the minor version in `TRIMTAB_TEST_KUBERNETES`."""
    minor_version = os.environ.get("TRIMTAB_TEST_KUBERNETES") or list(KUBERNETES_RELEASES)[-1]
    if minor_version not in KUBERNETES_RELEASES:
        raise ValueError(
            f"TRIMTAB_TEST_KUBERNETES is {minor_version!r}, expected one of {', '.join(KUBERNETES_RELEASES)}"
        )
    return KUBERNETES_RELEASES[minor_version]


KUBERNETES_RELEASE = get_kubernetes_release()
KUBERNETES_VERSION = tuple(map(int, KUBERNETES_RELEASE.split(".")[:2]))
PACKAGES = {
    "etcd=3.4.16": ["etcd"],
    f"kubernetes-server={KUBERNETES_RELEASE}": ["kube-apiserver", "kube-scheduler", "kube-controller-manager"],
    f"kubernetes-client={KUBERNETES_RELEASE}": ["kubectl"],
    "kubernetes-helm=4.1.3": ["helm"],
    "kubernetes-helm=3.19.0": ["helm@3"],
    "docker-compose=5.1.4": ["docker-compose"],
    "prometheus=2.34.0": ["prometheus"],
    "seaweedfs=4.18": ["weed"],
    "actionlint=1.7.12": ["actionlint"],
}
JAVA_PACKAGES = ("openjdk=21.0.10", "maven=3.9.11")
KAFKA_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion><groupId>trimtab</groupId><artifactId>broker</artifactId><version>0</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
  </dependencies>
</project>"""


class MissingProgramError(Exception):
    """A program cannot be installed on this machine. Tests that need it skip, or fail under CI=true."""


def ensure_program(name):
    """Return the path of the pinned program `name`, and download it on first use."""
    (package,) = (package for package, names in PACKAGES.items() if name in names)
    return str(_ensure_conda_prefix(package) / "bin" / name.partition("@")[0])


@functools.cache
def ensure_java():
    """Return the path of the system's Java if Kafka 4 supports its version, else of conda-forge's."""
    if system_java := shutil.which("java"):
        version_output = subprocess.run([system_java, "-version"], capture_output=True, text=True).stderr
        if (version := re.search(r'version "(\d+)', version_output)) and int(version[1]) >= 17:
            return system_java
    return str(_ensure_conda_prefix(*JAVA_PACKAGES) / "lib/jvm/bin/java")


def ensure_promtool():
    """Return the path of the system's promtool, else unpack Debian's package without root. conda-forge has none."""

    def fetch_files(directory):
        (directory / "lists/partial").mkdir(parents=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={directory}/lists", f"-oDir::Cache={directory}"]
        _run_command([*apt, "update"], directory)
        # Newer releases have split it from the server's package.
        if subprocess.run([*apt, "download", "promtool"], cwd=directory, capture_output=True).returncode:
            _run_command([*apt, "download", "prometheus"], directory)
        _run_command(["dpkg-deb", "--extract", *directory.glob("*.deb"), "."], directory)
        shutil.rmtree(directory / "lists")

    return shutil.which("promtool") or str(
        ensure_cached("promtool", "Debian's packages", fetch_files) / "usr/bin/promtool"
    )


def ensure_kafka_jars():
    """Return the directory of the broker's jar and its dependencies."""

    def fetch_files(directory):
        maven, environment = shutil.which("mvn"), dict(os.environ)
        if not maven or ensure_java() != shutil.which("java"):
            prefix = _ensure_conda_prefix(*JAVA_PACKAGES)
            maven = prefix / "bin/mvn"
            environment["JAVA_HOME"] = str(prefix / "lib/jvm")
        (directory / "pom.xml").write_text(KAFKA_POM)
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
        _run_command([maven, "--quiet", "--batch-mode", goal, "-DoutputDirectory=jars"], directory, environment)

    return ensure_cached(f"kafka-{KAFKA_VERSION}", "Maven Central", fetch_files) / "jars"


def _run_command(command, directory, environment=None):
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stdout or result.stderr)


def _ensure_conda_prefix(*specs):
    async def install_packages(prefix):
        import rattler

        exact_specs = [spec.replace("=", " ==") for spec in specs]
        records = await rattler.solve(["conda-forge"], exact_specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, cache_dir=CACHE_DIRECTORY / "downloads", show_progress=False)

    def fetch_files(prefix):
        # Use a separate thread, because the caller may be inside an event loop.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, install_packages(prefix)).result()

    return ensure_cached("+".join(specs).replace("=", "-"), "conda-forge", fetch_files)


def ensure_cached(name, source, fetch_files):
    directory = CACHE_DIRECTORY / name
    completion_marker = directory / ".complete"
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (CACHE_DIRECTORY / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not completion_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            try:
                fetch_files(directory)
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                raise MissingProgramError(f"{name} could not be fetched from {source}: {cause}") from error
            completion_marker.touch()
    return directory


if __name__ == "__main__":
    for ensure_dependency in [
        *(functools.partial(ensure_program, names[0]) for names in PACKAGES.values()),
        ensure_promtool,
        ensure_kafka_jars,
    ]:
        try:
            ensure_dependency()
        except MissingProgramError as error:
            print(error, file=sys.stderr)
