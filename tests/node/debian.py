"""Debian root file systems, built by debootstrap and cached outside the checkout."""

import hashlib
import os
import subprocess

from tests.harness.programs import ensure_cached

MIRROR_URL = os.environ.get("TRIMTAB_TEST_DEBIAN_MIRROR", "http://deb.debian.org/debian")


def run_command(*command, **options):
    """Return the output of `command`. On failure, raise a RuntimeError that starts with the output's last line."""
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    if result.returncode:
        last_line = result.stdout.strip().rpartition("\n")[2]
        raise RuntimeError(f"{command[0]} exited with {result.returncode}: {last_line}\n{result.stdout[-5000:]}")
    return result.stdout


def ensure_root_directory(suite, packages):
    """Return a directory with a minimal installation of the Debian release `suite` and of `packages`."""

    def bootstrap(directory):
        root = directory / "root"
        options = ["--variant=minbase", "--force-check-gpg", f"--include={','.join(packages)}"]
        # In its own mount namespace, so that an interrupted run leaves nothing mounted in the cache.
        run_command("unshare", "--mount", "debootstrap", *options, suite, root, MIRROR_URL)
        for pattern in ("var/cache/apt/archives/*.deb", "var/lib/apt/lists/*_*"):
            for file in root.glob(pattern):
                file.unlink()

    digest = hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    return ensure_cached(f"node-{suite}-{digest}", "Debian's packages", bootstrap) / "root"


def ensure_guest_root():
    packages = (
        "linux-image-cloud-amd64 containerd runc containernetworking-plugins iproute2 iptables kmod busybox-static"
    )
    return ensure_root_directory("bookworm", packages.split())


def ensure_python_root(*extra_packages):
    """Return a substitute for the `python:3.13-trixie` images, with Debian's own Python 3.13."""
    return ensure_root_directory("trixie", ["python3", "python-is-python3", "ca-certificates", *extra_packages])


def create_disk(source_directory, disk_file):
    """Write a sparse ext4 image with the content of `source_directory`, without mounting it."""
    run_command("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", source_directory, disk_file, "8G")
