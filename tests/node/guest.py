"""A QEMU guest with a real kubelet and containerd, joined to a `ControlPlane`."""

import json
import shutil
import socket
from pathlib import Path

import yaml

from tests.harness.api import is_ready
from tests.harness.control_plane import API_SERVICE_IP
from tests.harness.processes import Component, reserve_port
from tests.harness.programs import ensure_program
from tests.node.debian import create_disk, ensure_guest_root
from tests.support.kubelet_scenarios import BUSYBOX_IMAGE

# The API server resolves this name to reach the kubelet, for `kubectl exec`, `logs` and `port-forward`.
NODE_NAME = "localhost"
KERNEL_ARGUMENTS = [
    "console=ttyS0 quiet panic=-1 root=/dev/nvme0n1 rw rootwait net.ifnames=0",
    # These save emulated CPU time. Without address randomization, QEMU translates each program only once.
    "mitigations=off norandmaps init_on_alloc=0 tsc=reliable nowatchdog",
    'init=/bin/sh -- -c "mount -t devtmpfs dev /dev;',
    'until mount -t ext4 -o ro /dev/nvme0n2 /mnt; do sleep 1; done; exec /mnt/guest_init.sh"',
]
CONTAINERD_CONFIG = f"""version = 2
root = "/srv/containerd"
[debug]
level = "warn"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BUSYBOX_IMAGE}"
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "/mnt/cni" }}
"""
CNI_CONFIG = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
}
KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "imageGCHighThresholdPercent": 100,
    "runtimeRequestTimeout": "5m",
    "localStorageCapacityIsolation": False,  # Measuring disk usage is slow under emulation.
    "podLogsDir": "/srv/logs",
    "clusterDNS": ["10.96.0.10"],
    # The static policy makes a CPU resize of a Guaranteed pod Infeasible.
    "cpuManagerPolicy": "static",
    "cpuManagerReconcilePeriod": "1h",
    "kubeReserved": {"cpu": "100m"},
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


class Guest(Component):
    """One node, with the images of `image_disk`. `kubelet_port` is forwarded to its kubelet."""

    log_line_count = 30

    def __init__(self, cluster, image_disk):
        self._cluster, self._image_disk = cluster, image_disk

    def open(self):
        # QEMU's user networking reaches whatever its process can, and the kubelet's port has no authentication.
        interface_names = [name for _, name in socket.if_nameindex()]
        assert interface_names == ["lo"], f"expected only loopback, found {interface_names}; run `make test-node`"
        self.kubelet_port = reserve_port()
        root = ensure_guest_root()
        (kernel,) = root.glob("boot/vmlinuz-*")
        disks = [self.directory / "root.ext4", self.directory / "payload.ext4", self._image_disk]
        create_disk(root, disks[0])
        create_disk(self._write_payload(), disks[1])
        command = [
            "qemu-system-x86_64",
            *("-accel", "tcg", "-cpu", "Nehalem", "-smp", "1", "-m", "4096"),
            *("-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
            *("-kernel", kernel, "-append", " ".join(KERNEL_ARGUMENTS)),
            *("-netdev", f"user,id=net,hostfwd=tcp:127.0.0.1:{self.kubelet_port}-:{self.kubelet_port}"),
            *("-device", "virtio-net-pci,netdev=net,romfile="),
            *("-device", "nvme,serial=guest"),
        ]
        for number, disk in enumerate(disks, start=1):
            command += ["-drive", f"id=disk{number},file={disk},format=raw,if=none,snapshot=on"]
            command += ["-device", f"nvme-ns,drive=disk{number},nsid={number}"]
        self.add_process("qemu", command, readiness_probe=lambda: is_ready(self.get_node())).start(wait=False)
        self.processes["qemu"].wait_until_ready(600)

    def get_node(self):
        return self._cluster.api.get("Node", NODE_NAME) or {}

    def _write_payload(self):
        payload = self.directory / "payload"
        (payload / "cni").mkdir(parents=True)
        shutil.copy(Path(ensure_program("kube-apiserver")).with_name("kubelet"), payload)
        shutil.copy(Path(__file__).with_name("guest_init.sh"), payload)
        kubeconfig = yaml.safe_load(self._cluster.write_kubeconfig(self._cluster.tokens["kubelet"]).read_text())
        kubeconfig["clusters"][0]["cluster"]["server"] = f"https://{API_SERVICE_IP}"
        files = {
            "environment": f"NODE_NAME={NODE_NAME} API_SERVICE_IP={API_SERVICE_IP} API_PORT={self._cluster.port}\n",
            "containerd.toml": CONTAINERD_CONFIG,
            "cni/pods.conf": json.dumps(CNI_CONFIG),
            "kubelet.json": json.dumps(KUBELET_CONFIG | {"port": self.kubelet_port}),
            "kubeconfig": json.dumps(kubeconfig),
        }
        for name, text in files.items():
            (payload / name).write_text(text)
        return payload
