#!/bin/sh
# PID 1 of the QEMU guest: runs containerd and the kubelet. /mnt is the payload disk that guest.py builds.
set -eu
export PATH=/usr/sbin:/usr/bin
# Trade memory for less emulated CPU time in garbage collection.
export GOGC=400
. /mnt/environment

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /run
mkdir -p /dev/pts
mount -t devpts devpts /dev/pts
mount -t ext4 /dev/nvme0n3 /srv # The disk that image_disk.py builds.
mount --make-rshared /
modprobe --all virtio_pci virtio_net overlay veth

# These are the fixed addresses of QEMU's user networking; 10.0.2.2 is the loopback interface outside the guest.
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2
printf '127.0.0.1 localhost\n' >/etc/hosts
: >/etc/resolv.conf

# In place of kube-proxy, route the `kubernetes` Service to the API server.
echo 1 >/proc/sys/net/ipv4/ip_forward
for chain in PREROUTING OUTPUT; do
    iptables -t nat -A $chain -d "$API_SERVICE_IP" -p tcp --dport 443 -j DNAT --to-destination "10.0.2.2:$API_PORT"
done
iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE

containerd --config /mnt/containerd.toml &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
/mnt/kubelet --config /mnt/kubelet.json --kubeconfig /mnt/kubeconfig --root-dir /srv/kubelet \
    --hostname-override "$NODE_NAME" --node-ip 10.0.2.15
