"""`make test-node`: builds the images, then runs this directory's tests in a network namespace with only loopback."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from tests.harness.programs import MissingProgramError, ensure_program
from tests.node.image_disk import IMAGE_DISK_VARIABLE, ensure_image_disk

DEBIAN_PACKAGES_BY_PROGRAM = {
    "qemu-system-x86_64": "qemu-system-x86",
    "debootstrap": "debootstrap",
    "buildah": "buildah",
    "mke2fs": "e2fsprogs",
    "ip": "iproute2",
    "unshare": "util-linux",
    "jlink": "default-jdk-headless",
}
# Each guest has one CPU.
PYTEST_FLAGS = ["--numprocesses=2", "--dist=loadfile", "--timeout=1800", "--verbose", "--durations=5"]
ISOLATION_COMMAND = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def check_prerequisites():
    """Raise `MissingProgramError` with the reason if this machine cannot run the tests."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise MissingProgramError("it needs Linux on x86-64")
    if os.geteuid():
        raise MissingProgramError("it needs root, for debootstrap, buildah and a network namespace")
    if packages := [package for name, package in DEBIAN_PACKAGES_BY_PROGRAM.items() if not shutil.which(name)]:
        raise MissingProgramError(f"it needs these Debian packages: {' '.join(packages)}")
    result = subprocess.run(["unshare", "--mount", *ISOLATION_COMMAND, "true"], capture_output=True, text=True)
    if result.returncode:
        raise MissingProgramError(f"it cannot create mount and network namespaces: {result.stderr.strip()}")


def run_tests(pytest_arguments):
    check_prerequisites()
    # Nothing can be downloaded from inside the network namespace.
    for name in ("etcd", "kube-apiserver", "kubectl", "helm"):
        ensure_program(name)
    environment = os.environ | {IMAGE_DISK_VARIABLE: str(ensure_image_disk())}
    command = [*ISOLATION_COMMAND, sys.executable, "-m", "pytest", Path(__file__).parent, *PYTEST_FLAGS]
    return subprocess.run([*command, *pytest_arguments], env=environment).returncode


if __name__ == "__main__":
    try:
        sys.exit(run_tests(sys.argv[1:]))
    except MissingProgramError as error:
        is_required = os.environ.get("CI") == "true"
        print(f"test-node {'failed' if is_required else 'skipped'}: {error}", file=sys.stderr)
        sys.exit(int(is_required))
