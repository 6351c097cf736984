"""A real Apache Kafka broker."""

import asyncio
import base64
import contextlib
import os
import re
import secrets
import shutil
import socket
import struct
import subprocess
import uuid
from pathlib import Path
from types import SimpleNamespace

from cryptography.hazmat.primitives import serialization

from tests.harness.processes import Component, reserve_port
from tests.harness.programs import KAFKA_VERSION, ensure_java, ensure_kafka_jars
from tests.harness.waiting import wait_until

# A short-lived broker does not amortize the cost of the optimizing compiler or of a concurrent garbage collector.
JVM_FLAGS = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g", "-Xmn128m", "-XX:-UsePerfData"]
PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 500,
    "num.network.threads": 2,
    "num.io.threads": 2,
    "background.threads": 2,
    "log.cleaner.dedupe.buffer.size": 16 * 2**20,
    "log.index.size.max.bytes": 2**18,
}


def generate_topic_prefix():
    """Return a unique topic prefix, which isolates a test on a shared broker."""
    return f"test-{secrets.token_hex(4)}."


def write_keystore(certificate, path):
    """Write a trustme certificate as a PEM keystore, whose key Kafka reads only in PKCS #8 form."""
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(pem + b"".join(certificate_pem.bytes() for certificate_pem in certificate.cert_chain_pems))


class KafkaBroker(Component):
    """A dedicated broker, run from its jars, that a test may configure, stop, kill or suspend.

    `address` is its plaintext listener. `listeners` adds others, such as {"SECURE": "SASL_SSL"}, which are then in
    `addresses`. `scram_users` maps names to passwords, for both SCRAM mechanisms.
    """

    def __init__(self, properties=None, *, listeners=None, scram_users=None):
        self._properties = properties or {}
        self._protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"} | (listeners or {})
        self._scram_users = scram_users or {}

    def open(self):
        self.addresses = {name: f"127.0.0.1:{reserve_port()}" for name in self._protocols}
        self.address = self.addresses["PLAINTEXT"]
        properties = PROPERTIES | _build_listener_properties(self._protocols, self.addresses, self.addresses)
        properties |= {"log.dirs": self.directory / "data"} | self._properties
        _write_properties(self.directory / "server.properties", properties)
        self._java_command = [
            ensure_java(),
            *JVM_FLAGS,
            f"-Djava.io.tmpdir={self.directory}",
            "-cp",
            f"{ensure_kafka_jars()}/*",
        ]
        self._format_storage()
        command = [*self._java_command, "kafka.Kafka", "server.properties"]
        self.broker = self.add_process("kafka", command, readiness_probe=lambda: _is_serving(self.address))
        self.start()

    def reset_storage(self):
        """Kill the broker and erase its data. It restarts with a new cluster ID at the same address."""
        self.kill()
        shutil.rmtree(self.directory / "data")
        self._format_storage()

    def register_stopped_broker(self, node_id):
        """Start another broker of this cluster and stop it, so that it is registered but absent from the metadata."""
        address, directory = f"127.0.0.1:{reserve_port()}", self.directory / f"broker-{node_id}"
        properties = PROPERTIES | _build_listener_properties(self._protocols, self.addresses, {"PLAINTEXT": address})
        properties |= {"process.roles": "broker", "node.id": node_id, "listeners": f"PLAINTEXT://{address}"}
        properties |= {"log.dirs": directory}
        directory.mkdir()
        metadata = (self.directory / "data/meta.properties").read_text()
        cluster_id = re.search(r"cluster\.id=(.*)", metadata)[1]
        _write_properties(directory / "meta.properties", {"version": 1, "cluster.id": cluster_id, "node.id": node_id})
        _write_properties(path := self.directory / f"broker-{node_id}.properties", properties)
        command = [*self._java_command, "kafka.Kafka", path]
        process = self.add_process(f"kafka-{node_id}", command, readiness_probe=lambda: _is_serving(address))
        process.start()
        process.stop()

    def create_acls(self, grants):
        """Add ACLs, given as (user, operation, "topic" or "group", name). A name that ends in `*` is a prefix."""
        asyncio.run(_create_acls(self.address, grants))

    def _format_storage(self):
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        command = [
            *self._java_command,
            "kafka.tools.StorageTool",
            "format",
            f"--cluster-id={cluster_id}",
            "--config=server.properties",
        ]
        for name, password in self._scram_users.items():
            command += [f"--add-scram=SCRAM-SHA-{bits}=[name={name},password={password}]" for bits in (256, 512)]
        result = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@contextlib.contextmanager
def provide_kafka():
    """Yield an object with an `address`: TRIMTAB_TEST_KAFKA, else a container if Docker runs, else a `KafkaBroker`."""
    if address := os.environ.get("TRIMTAB_TEST_KAFKA"):
        yield SimpleNamespace(address=address)
    else:
        with _run_container() if _is_docker_running() else KafkaBroker() as broker:
            yield broker


async def _create_acls(address, grants):
    from aiokafka.client import AIOKafkaClient
    from aiokafka.protocol.admin import CreateAclsRequest

    resources = {"topic": 2, "group": 3}
    operations = {"Read": 3, "Write": 4, "Create": 5, "Describe": 8, "DescribeConfigs": 10}
    literal, prefixed, allow = 3, 4, 3
    client = AIOKafkaClient(bootstrap_servers=address)
    try:
        await client.bootstrap()
        for user, operation, resource, name in grants:
            pattern = (resources[resource], name.removesuffix("*"), prefixed if name.endswith("*") else literal)
            request = CreateAclsRequest(*pattern, f"User:{user}", "*", operations[operation], allow)
            ((code, message),) = (await client.send(PROPERTIES["node.id"], request)).creation_responses
            assert code == 0, message
    finally:
        await client.close()


def _is_docker_running():
    if not Path("/var/run/docker.sock").exists():
        return False
    import docker

    try:
        with contextlib.closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextlib.contextmanager
def _run_container():
    # The Kafka module of testcontainers does not support the apache/kafka image.
    from testcontainers.core.container import DockerContainer

    port = reserve_port()
    protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", "HOST": "PLAINTEXT"}
    bound_addresses = {"PLAINTEXT": "localhost:9092", "CONTROLLER": "localhost:9093", "HOST": ":9094"}
    advertised_addresses = bound_addresses | {"HOST": f"127.0.0.1:{port}"}
    container = DockerContainer(f"apache/kafka:{KAFKA_VERSION}").with_bind_ports(9094, ("127.0.0.1", port))
    for name, value in (
        PROPERTIES | _build_listener_properties(protocols, bound_addresses, advertised_addresses)
    ).items():
        container.with_env("KAFKA_" + name.upper().replace(".", "_"), str(value))
    with container:
        wait_until(lambda: _is_serving(advertised_addresses["HOST"]), 120, description="the Kafka container is ready")
        yield SimpleNamespace(address=advertised_addresses["HOST"])


def _write_properties(path, properties):
    path.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))


def _build_listener_properties(protocols, bound_addresses, advertised_addresses):
    return {
        "listeners": ",".join(f"{name}://{address}" for name, address in bound_addresses.items()),
        "advertised.listeners": ",".join(
            f"{name}://{address}" for name, address in advertised_addresses.items() if name != "CONTROLLER"
        ),
        "listener.security.protocol.map": ",".join(f"{name}:{protocol}" for name, protocol in protocols.items()),
        "controller.quorum.voters": f"1@{bound_addresses['CONTROLLER']}",
    }


def _is_serving(address):
    """Return whether a Metadata request (version 1, no topics) lists a broker. The port opens much earlier."""
    host, port = address.split(":")
    request = struct.pack(">hhihi", 3, 1, 0, -1, 0)
    try:
        with socket.create_connection((host, int(port)), timeout=2) as connection:
            connection.sendall(struct.pack(">i", len(request)) + request)
            _size, _correlation_id, broker_count = struct.unpack(">iii", connection.recv(4096)[:12])
    except (OSError, struct.error):
        return False
    return broker_count > 0
