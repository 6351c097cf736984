"""A real S3 server: SeaweedFS, with one bucket."""

from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.harness.processes import Component, reserve_port
from tests.harness.programs import ensure_program

BUCKET, ACCESS_KEY_ID, SECRET_ACCESS_KEY = "trimtab", "test-key", "test-secret"


class S3Server(Component):
    """Pass `url` to Trimtab as `--store`, with the variables in `env`. `store` is a client for the same bucket."""

    url = f"s3://{BUCKET}"

    def open(self):
        ports = {
            f"{component}.port{suffix}": reserve_port()
            for component in ("master", "volume", "filer", "s3")
            for suffix in ("", ".grpc")
        }
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET_ACCESS_KEY,
        }
        self.store = S3Store(
            BUCKET,
            endpoint=self.endpoint,
            access_key_id=ACCESS_KEY_ID,
            secret_access_key=SECRET_ACCESS_KEY,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        command = [
            ensure_program("weed"),
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=64",
            "-master.peers=none",
            "-volume.max=32",
            "-volume.preStopSeconds=0",
            "-s3",
            "-s3.port.iceberg=0",
            *(f"-{flag}={port}" for flag, port in ports.items()),
        ]
        # SeaweedFS reads its admin credentials from the environment, and creates a bucket on the first write.
        self.server = self.add_process("seaweedfs", command, env=self.env, readiness_probe=self._accepts_writes)
        self.cleanup.callback(_remove_sockets, ports.values())
        self.start()

    def _accepts_writes(self):
        try:
            self.store.put("probe", b"probe")
            self.store.delete("probe")
        except (BaseError, OSError):
            return False
        return True


def _remove_sockets(ports):
    # SeaweedFS creates its Unix sockets in /tmp regardless of `-dir`, and does not remove them.
    for port in ports:
        for socket_path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            socket_path.unlink()
