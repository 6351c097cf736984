"""TLS, mutual TLS and SASL on a real broker, with a proxy that captures the traffic."""

import asyncio
import base64
import contextlib
import json
import shutil
import time

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaConnectionError
from cryptography.hazmat.primitives import serialization

from tests.harness.kafka import KafkaBroker, generate_topic_prefix
from tests.harness.processes import reserve_port
from tests.harness.waiting import wait_until_async
from tests.support.cli_runner import run_cli_in_process
from tests.support.fake_processors import (
    SampleCounter,
    build_service,
    build_usage,
    get_sample_counts,
)
from tests.support.kafka_driver import run_kafka_driver
from trimtab_cli.flags.kafka import parse_kafka_flags

PASSWORD = "a-password-for-tests"
LISTENERS = {"TLS": "SSL", "MUTUAL": "SSL", "SASLTLS": "SASL_SSL", "SASLCLEAR": "SASL_PLAINTEXT", "OAUTH": "SASL_SSL"}
OAUTH_FLAGS = "--kafka-ca-file=ca.pem --kafka-sasl-mechanism=OAUTHBEARER"
TLS_HANDSHAKE = b"\x16\x03"


class ProxiedKafkaBroker(KafkaBroker):
    """Advertises a proxy's port for each listener, so that every connection of every client passes through it."""

    def _format_storage(self):
        self.proxy_ports = {name: reserve_port() for name in LISTENERS}
        advertised_listeners = [
            f"PLAINTEXT://{self.address}",
            *(f"{name}://127.0.0.1:{port}" for name, port in self.proxy_ports.items()),
        ]
        with (self.directory / "server.properties").open("a") as properties:
            properties.write(f"advertised.listeners={','.join(advertised_listeners)}\n")
        super()._format_storage()

    @contextlib.asynccontextmanager
    async def run_proxy(self, listener):
        """Yield a list of the bytes that clients have sent to `listener`, one entry per connection."""
        captures = []

        async def copy_stream(reader, writer, capture):
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(65536):
                    capture += data
                    writer.write(data)

        async def relay_connection(from_client, to_client):
            from_broker, to_broker = await asyncio.open_connection(*self.addresses[listener].split(":"))
            captures.append(bytearray())
            await asyncio.gather(
                copy_stream(from_client, to_broker, captures[-1]), copy_stream(from_broker, to_client, bytearray())
            )

        with contextlib.closing(await asyncio.start_server(relay_connection, "127.0.0.1", self.proxy_ports[listener])):
            yield captures


def build_token(lifetime_s=3600):
    """Return an unsigned JWT, which Kafka's default OAUTHBEARER validator accepts until it expires."""
    parts = [{"alg": "none"}, {"sub": "trimtab", "exp": time.time() + lifetime_s}]
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


@pytest.fixture(scope="module")
def credentials_directory(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    for name in ("broker", "client"):
        certificate = authority.issue_cert("127.0.0.1")
        key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
        pkcs8 = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (directory / f"{name}.pem").write_bytes(pkcs8 + certificate.cert_chain_pems[0].bytes())
    (directory / "password").write_text(PASSWORD + "\n")
    (directory / "expired-token").write_text(build_token(lifetime_s=-1))
    return directory


@pytest.fixture(scope="module")
def broker(credentials_directory):
    plain_config = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_trimtab="{PASSWORD}";'
    scram_config = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    modules = {"plain": plain_config, "scram-sha-256": scram_config, "scram-sha-512": scram_config}
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": credentials_directory / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": credentials_directory / "ca.pem",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
    }
    for listener in ("sasltls", "saslclear"):
        properties |= {f"listener.name.{listener}.{name}.sasl.jaas.config": text for name, text in modules.items()}
    properties |= {
        "listener.name.oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.oauth.oauthbearer.sasl.jaas.config": (
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";'
        ),
        "listener.name.oauth.oauthbearer.connections.max.reauth.ms": 2000,
    }
    with ProxiedKafkaBroker(properties, listeners=LISTENERS, scram_users={"trimtab": PASSWORD}) as running_broker:
        yield running_broker


async def run_round_trip(broker, listener, **flags):
    """Pass a sample through the admin client, the producer, the readers and Faust."""
    options = parse_kafka_flags(f"127.0.0.1:{broker.proxy_ports[listener]}", generate_topic_prefix(), 1, **flags)
    async with run_kafka_driver(options, build_service(SampleCounter)) as driver:
        await driver.publish_records([build_usage("web-0")])
        await wait_until_async(lambda: get_sample_counts(driver))


def build_sasl_flags(credentials_directory, mechanism):
    return {
        "kafka_sasl_mechanism": mechanism,
        "kafka_username": "trimtab",
        "kafka_password_file": credentials_directory / "password",
    }


async def test_connections_are_encrypted_with_tls_mutual_tls_and_sasl(broker, credentials_directory):
    cases = [("TLS", {}), ("MUTUAL", {"kafka_cert_file": credentials_directory / "client.pem"})]
    cases += [
        ("SASLTLS", build_sasl_flags(credentials_directory, mechanism))
        for mechanism in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
    ]
    async with (
        broker.run_proxy("TLS") as tls_captures,
        broker.run_proxy("MUTUAL") as mutual_tls_captures,
        broker.run_proxy("SASLTLS") as sasl_captures,
    ):
        await asyncio.gather(
            *(
                run_round_trip(broker, listener, kafka_ca_file=credentials_directory / "ca.pem", **flags)
                for listener, flags in cases
            )
        )
    for captures in (tls_captures, mutual_tls_captures, sasl_captures):
        assert {bytes(capture[:2]) for capture in captures if capture} == {TLS_HANDSHAKE}
        assert not any(
            secret in capture for capture in captures for secret in (PASSWORD.encode(), b"default.samplecounter")
        )


async def test_proxy_captures_faust_password_without_tls(broker, credentials_directory):
    async with broker.run_proxy("SASLCLEAR") as captures:
        await run_round_trip(broker, "SASLCLEAR", kafka_tls=False, **build_sasl_flags(credentials_directory, "PLAIN"))
    group_captures = [capture for capture in captures if b"default.samplecounter" in capture]
    assert group_captures
    assert all(PASSWORD.encode() in capture for capture in group_captures)


async def test_oauth_client_resumes_after_session_expiry_and_token_endpoint_outage(broker, credentials_directory):
    is_available, failed_requests, port = True, [], reserve_port()

    async def issue_token(request):
        if is_available:
            return web.json_response({"access_token": build_token()})
        failed_requests.append(request)
        return web.Response(status=503)

    options = parse_kafka_flags(
        f"127.0.0.1:{broker.proxy_ports['OAUTH']}",
        generate_topic_prefix(),
        1,
        kafka_ca_file=credentials_directory / "ca.pem",
        kafka_token_url=f"http://127.0.0.1:{port}/token",
        kafka_sasl_extension=["logicalCluster=test"],
        **build_sasl_flags(credentials_directory, "OAUTHBEARER"),
    )
    async with (
        RawTestServer(issue_token, port=port),
        broker.run_proxy("OAUTH") as captures,
        run_kafka_driver(options, build_service(SampleCounter)) as driver,
    ):
        await driver.publish_records([build_usage("before")])
        await wait_until_async(lambda: get_sample_counts(driver))
        is_available = False
        await wait_until_async(lambda: len(failed_requests) >= 10)
        is_available = True
        await driver.publish_records([build_usage("after")])
        await wait_until_async(lambda: "after" in get_sample_counts(driver))
        assert get_sample_counts(driver) == {"before": 1, "after": 1}
    assert {bytes(capture[:2]) for capture in captures if capture} == {TLS_HANDSHAKE}


async def test_rotated_tls_files_are_used_by_new_connections(broker, credentials_directory, tmp_path):
    ca_path, cert_path, other_authority = tmp_path / "ca.pem", tmp_path / "client.pem", trustme.CA()
    other_authority.cert_pem.write_to_path(ca_path)
    other_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert_path)
    options = parse_kafka_flags(broker.addresses["MUTUAL"], kafka_ca_file=ca_path, kafka_cert_file=cert_path)
    client_arguments = options.build_client_arguments()

    async def can_connect():
        admin = AIOKafkaAdminClient(**client_arguments)
        try:
            await admin.start()
        except KafkaConnectionError:
            return False
        finally:
            await admin.close()
        return True

    assert not await can_connect()
    shutil.copy(credentials_directory / "ca.pem", ca_path)
    assert not await can_connect()
    shutil.copy(credentials_directory / "client.pem", cert_path)
    assert await can_connect()
    cert_path.write_bytes(cert_path.read_bytes()[:200])
    assert await can_connect(), "a partly written file must not replace the loaded certificate"


@pytest.mark.parametrize(
    ("listener", "flags", "cause"),
    [
        ("OAUTH", f"{OAUTH_FLAGS} --kafka-token-file=expired-token", 'rejected the token: {"status":"invalid_token"'),
        ("OAUTH", f"{OAUTH_FLAGS} --kafka-token-file=missing-token", "cannot read missing-token"),
        ("SASLTLS", "--kafka-ca-file=ca.pem --kafka-sasl-mechanism=PLAIN --kafka-username=trimtab", "uthentication"),
        ("TLS", "--kafka-tls", "certificate verify failed"),
        ("MUTUAL", "--kafka-ca-file=ca.pem", "TLS"),
        ("TLS", "", "TLS"),
    ],
)
def test_rejected_connection_prints_one_line_without_password(
    broker, credentials_directory, monkeypatch, listener, flags, cause
):
    monkeypatch.chdir(credentials_directory)
    monkeypatch.setenv("TRIMTAB_KAFKA_PASSWORD", "a-wrong-password")
    result = run_cli_in_process("run", "console", f"--kafka={broker.addresses[listener]}", *flags.split())
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert cause in result.stderr
    assert "a-wrong-password" not in result.stderr
