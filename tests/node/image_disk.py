"""The guest's disk of unpacked images, cached until one of their inputs changes."""

import hashlib
import tempfile
from pathlib import Path

from tests.harness.chart import ROOT
from tests.harness.programs import CACHE_DIRECTORY
from tests.node.debian import create_disk, ensure_guest_root, run_command
from tests.node.images import build_image_archives

IMAGE_DISK_VARIABLE = "TRIMTAB_TEST_IMAGE_DISK"
INPUT_PATTERNS = (
    "libs/**/* services/**/* pyproject.toml constraints.txt deploy/Dockerfile .dockerignore "
    "tests/node/debian.py tests/node/image*.py tests/node/*.java"
)
# Hashing and unpacking take minutes under emulation, so the guest's own containerd does both in a chroot. It runs no
# container, and has no access to /sys/fs/cgroup.
IMPORT_SCRIPT = """set -eu
mount --bind "$2" "$1/srv"
mount --bind "$3" "$1/mnt"
mount -t proc proc "$1/proc"
mount -t tmpfs tmpfs "$1/run"
exec chroot "$1" sh -euc '
    echo "disabled_plugins = [\\"cri\\"]" >/run/containerd.toml
    containerd --config /run/containerd.toml --root /srv/containerd --log-level error &
    for archive in /mnt/*.tar; do ctr --namespace k8s.io images import "$archive"; done
    kill $! && wait'
"""


def ensure_image_disk():
    """Return an ext4 image whose directory `containerd` is a containerd root with every image."""
    disk = CACHE_DIRECTORY / f"node-images-{_compute_input_digest()}.ext4"
    if not disk.exists():
        print("Building the images", flush=True)
        guest_root = ensure_guest_root()
        with tempfile.TemporaryDirectory(prefix="node-build-", dir=CACHE_DIRECTORY) as work_directory:
            archives, content = Path(work_directory, "archives"), Path(work_directory, "content")
            archives.mkdir()
            content.mkdir()
            build_image_archives(Path(work_directory), archives)
            unshare_command = ["unshare", "--mount", "--net", "--pid", "--kill-child"]
            run_command(*unshare_command, "sh", "-c", IMPORT_SCRIPT, "sh", guest_root, content, archives)
            create_disk(content, content.with_suffix(".ext4"))
            for outdated_disk in CACHE_DIRECTORY.glob("node-images-*.ext4"):
                outdated_disk.unlink()
            content.with_suffix(".ext4").rename(disk)
    return disk


def _compute_input_digest():
    digest = hashlib.sha256()
    for file in sorted(file for pattern in INPUT_PATTERNS.split() for file in ROOT.glob(pattern)):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(f"{file.relative_to(ROOT)}\0".encode() + file.read_bytes())
    return digest.hexdigest()[:12]
