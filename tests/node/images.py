"""Container images, built by buildah with no engine and no registry."""

import re
import shutil
from pathlib import Path

from tests.harness.chart import ROOT
from tests.node.debian import ensure_guest_root, ensure_python_root, run_command
from tests.support.kubelet_scenarios import BUSYBOX_IMAGE

JVM_IMAGE = "localhost/jvm:test"
TRIMTAB_IMAGE = "localhost/trimtab:test"


def build_image_archives(work_directory, output_directory):
    """Build every image, and write each to `output_directory` as a tar archive."""
    builder = ImageBuilder(work_directory)
    builder.build_busybox()
    builder.build_jvm()
    builder.build_trimtab()
    for index, image in enumerate((BUSYBOX_IMAGE, JVM_IMAGE, TRIMTAB_IMAGE)):
        builder.run_buildah("push", image, f"docker-archive:{output_directory}/{index}.tar:{image}")


class ImageBuilder:
    """Runs buildah on a private image store in `directory`."""

    def __init__(self, directory):
        self._directory = directory

    def run_buildah(self, *arguments):
        storage_flags = [f"--root={self._directory}/storage", f"--runroot={self._directory}/run"]
        # In its own mount namespace, so that an interrupted run leaves nothing mounted.
        return run_command("unshare", "--mount", "buildah", *storage_flags, "--storage-driver=overlay", *arguments)

    def import_directory(self, root, image, *config_flags):
        """Create the single-layer `image` from the directory `root`."""
        container = self.run_buildah("from", "scratch").split()[-1]
        self.run_buildah("add", container, root, "/")
        self.run_buildah("config", "--env=PATH=/usr/sbin:/usr/bin:/bin", *config_flags, container)
        self.run_buildah("commit", "--rm", container, image)

    def build_busybox(self):
        """Build the image that serves both as the sandbox and as most workloads."""
        root = self._create_busybox_root("busybox")
        self.import_directory(root, BUSYBOX_IMAGE, '--cmd=["sleep", "inf"]')

    def build_jvm(self):
        """Build an image with HeapFiller.java and the `java.base` module of this machine's JDK."""
        root = self._create_busybox_root("jvm")
        run_command("jlink", "--add-modules=java.base", f"--output={root}/jvm")
        run_command("javac", "-d", root, Path(__file__).with_name("HeapFiller.java"))
        dependencies = run_command("ldd", root / "jvm/bin/java", *root.glob("jvm/lib/**/*.so"))
        for library in set(re.findall(r"\s(/(?:usr/)?lib\S+) \(", dependencies)):
            destination = root / library.lstrip("/")
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, destination)
        self.import_directory(root, JVM_IMAGE, '--cmd=["/jvm/bin/java", "HeapFiller"]')

    def build_trimtab(self):
        """Build deploy/Dockerfile from the working tree."""
        self.import_directory(ensure_python_root("python3-pip"), "localhost/build-base")
        self.import_directory(ensure_python_root(), "localhost/runtime-base")
        self.run_buildah(
            "build",
            f"--file={ROOT}/deploy/Dockerfile",
            "--build-arg=BUILD_IMAGE=localhost/build-base",
            "--build-arg=RUNTIME_IMAGE=localhost/runtime-base",
            f"--tag={TRIMTAB_IMAGE}",
            "--pull-never",
            # Unlike an OCI runtime, this creates no cgroup.
            "--isolation=chroot",
            # pip must trust the same certificate authorities as this machine.
            "--volume=/etc/ssl/certs/ca-certificates.crt:/etc/ssl/certs/ca-certificates.crt:ro",
            ROOT,
        )

    def _create_busybox_root(self, name):
        root = self._directory / name
        (root / "bin").mkdir(parents=True)
        (root / "tmp").mkdir()
        busybox = shutil.copy(ensure_guest_root() / "bin/busybox", root / "bin")
        for applet in set(run_command(busybox, "--list").split()) - {"busybox"}:
            (root / "bin" / applet).symlink_to("busybox")
        return root
