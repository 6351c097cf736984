"""The Kafka connection flags, shared by `run`, `record` and `explain`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from trimtab.errors import InvalidInputError
from trimtab.files.reader import read_secret
from trimtab.stream.kafka.options import DEFAULT_PARTITION_COUNT, KafkaOptions
from trimtab_cli.flags.common import build_option, parse_duration_flag

if TYPE_CHECKING:  # The token sources load asyncio and structlog, which would slow down every command.
    from trimtab.stream.kafka.token_sources import TokenSource

_SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")
_COMPRESSION_CODECS = ("zstd", "lz4", "snappy", "gzip", "none")
_SASL_EXTENSION_PATTERN = re.compile(r"(?!auth=)[A-Za-z]+=[ -~]+")  # RFC 7628, section 3.1
_SERVER_PATTERN = re.compile(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:(?P<port>[0-9]{1,5}))?")


def parse_kafka_flags(
    kafka: Annotated[
        str | None, build_option("HOSTS", "Use these Kafka brokers: a comma-separated list of HOST:PORT.")
    ] = None,
    topic_prefix: Annotated[str, build_option("TEXT", "The prefix of every topic and consumer group.")] = "trimtab.",
    partitions: Annotated[
        int | None,
        build_option(
            "NUMBER",
            f"For new topics; existing topics must match.  [default: {DEFAULT_PARTITION_COUNT}]",
            min=1,
            max=1024,
        ),
    ] = None,
    replication_factor: Annotated[
        int | None, build_option("NUMBER", "For new topics.  [default: 3, or the size of a smaller cluster]", min=1)
    ] = None,
    kafka_tls: Annotated[
        bool | None, build_option(None, "Use TLS. On by default with SASL, a CA or a certificate.")
    ] = None,
    kafka_ca_file: Annotated[Path | None, build_option("FILE", "The CA that signed the brokers' certificates.")] = None,
    kafka_cert_file: Annotated[Path | None, build_option("FILE", "The client certificate, for mutual TLS.")] = None,
    kafka_key_file: Annotated[
        Path | None, build_option("FILE", "The client key, unless the certificate file contains it.")
    ] = None,
    kafka_sasl_mechanism: Annotated[
        str | None, build_option("NAME", "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER.")
    ] = None,
    kafka_username: Annotated[str | None, build_option("NAME", "The SASL user name, or the OAuth client ID.")] = None,
    kafka_password_file: Annotated[
        Path | None, build_option("FILE", "The SASL password or OAuth client secret; or set TRIMTAB_KAFKA_PASSWORD.")
    ] = None,
    kafka_token_file: Annotated[
        Path | None, build_option("FILE", "For OAUTHBEARER: the token, read at each connection.")
    ] = None,
    kafka_token_url: Annotated[
        str | None, build_option("URL", "For OAUTHBEARER: the token endpoint for the client credentials grant.")
    ] = None,
    kafka_token_scope: Annotated[str | None, build_option("TEXT", "The scope to request from the endpoint.")] = None,
    kafka_aws_region: Annotated[
        str | None, build_option("REGION", "For OAUTHBEARER: use AWS IAM with an MSK cluster in this region.")
    ] = None,
    kafka_sasl_extension: Annotated[
        list[str] | None, build_option("NAME=VALUE", "For OAUTHBEARER: a SASL extension. May be repeated.")
    ] = None,
    kafka_compression: Annotated[str, build_option("CODEC", "zstd, lz4, snappy, gzip or none.")] = "zstd",
    kafka_session_timeout: Annotated[
        str, build_option("DURATION", "How long a process without heartbeats keeps its partitions.")
    ] = "10s",
) -> KafkaOptions | None:
    if not kafka:
        return None
    if not re.fullmatch(r"[A-Za-z0-9._-]{0,200}", topic_prefix):
        raise InvalidInputError(
            f"--topic-prefix {topic_prefix!r} must be letters, digits, dots, dashes and underscores"
        )
    mechanism = kafka_sasl_mechanism.upper() if kafka_sasl_mechanism else None
    password = read_secret(kafka_password_file) if kafka_password_file else os.environ.get("TRIMTAB_KAFKA_PASSWORD")
    token_source: TokenSource | None = None
    token_flag_count = sum(map(bool, (kafka_token_file, kafka_token_url, kafka_aws_region)))
    if mechanism == "OAUTHBEARER":
        if token_flag_count != 1:
            raise InvalidInputError(
                "OAUTHBEARER needs exactly one of --kafka-token-file, --kafka-token-url and --kafka-aws-region"
            )
        if kafka_token_url:
            token_source = _parse_token_url(kafka_token_url, kafka_username, password, kafka_token_scope, kafka_ca_file)
        elif kafka_username or kafka_password_file or kafka_token_scope:
            raise InvalidInputError(
                "with OAUTHBEARER, --kafka-username, --kafka-password-file and --kafka-token-scope "
                "need --kafka-token-url"
            )
        else:
            from trimtab.stream.kafka.token_sources import FileTokenSource

            token_source = FileTokenSource(kafka_token_file) if kafka_token_file else _parse_region(kafka_aws_region)
    elif token_flag_count or kafka_token_scope or kafka_sasl_extension:
        raise InvalidInputError(
            "--kafka-token-*, --kafka-aws-region and --kafka-sasl-extension need --kafka-sasl-mechanism OAUTHBEARER"
        )
    elif (mechanism or kafka_username) and not (mechanism in _SASL_MECHANISMS and kafka_username and password):
        raise InvalidInputError(
            f"SASL needs --kafka-sasl-mechanism ({', '.join(_SASL_MECHANISMS)}), --kafka-username, "
            "and --kafka-password-file or TRIMTAB_KAFKA_PASSWORD"
        )
    if kafka_key_file and not kafka_cert_file:
        raise InvalidInputError("--kafka-key-file needs --kafka-cert-file")
    if kafka_tls is False and (kafka_ca_file or kafka_cert_file):
        raise InvalidInputError("--no-kafka-tls contradicts --kafka-ca-file and --kafka-cert-file")
    options = KafkaOptions(
        hosts=kafka,
        topic_prefix=topic_prefix,
        partition_count=partitions,
        replication_factor=replication_factor,
        tls=bool(mechanism or kafka_ca_file or kafka_cert_file) if kafka_tls is None else kafka_tls,
        ca_file=kafka_ca_file,
        cert_file=kafka_cert_file,
        key_file=kafka_key_file,
        sasl_mechanism=mechanism,
        username=kafka_username,
        password=password,
        session_timeout_s=parse_duration_flag("--kafka-session-timeout", kafka_session_timeout, min_s=1),
        token_source=token_source,
        sasl_extensions=dict(map(_parse_sasl_extension, kafka_sasl_extension or [])),
        compression=_parse_compression(kafka_compression),
    )
    matches = [_SERVER_PATTERN.fullmatch(server) for server in options.servers]
    if not matches or not all(match and int(match["port"] or 0) <= 65535 for match in matches):
        # The value is not quoted, since it may contain a password.
        raise InvalidInputError("--kafka must be HOST:PORT, or several with commas, with no scheme or user")
    return options


def _parse_token_url(
    url: str, client_id: str | None, client_secret: str | None, scope: str | None, ca_file: Path | None
) -> "TokenSource":
    if not re.fullmatch(r"https?://[^/@\s]+(/\S*)?", url):
        # The value is not quoted, since it may contain a password.
        raise InvalidInputError("--kafka-token-url must be an http:// or https:// URL with no user or password")
    if not (client_id and client_secret):
        raise InvalidInputError(
            "--kafka-token-url needs the client ID in --kafka-username, "
            "and the client secret in --kafka-password-file or TRIMTAB_KAFKA_PASSWORD"
        )
    from trimtab.stream.kafka.token_sources import ClientCredentialsTokenSource

    return ClientCredentialsTokenSource(url, client_id, client_secret, scope, ca_file)


def _parse_region(region: str | None) -> "TokenSource":
    if not region or not re.fullmatch(r"[a-z]+(-[a-z]+)+-[0-9]+", region):
        raise InvalidInputError(f"--kafka-aws-region {region!r} must be a region such as eu-west-1")
    from trimtab.stream.kafka.token_sources import MskIamTokenSource

    return MskIamTokenSource(region)


def _parse_sasl_extension(text: str) -> tuple[str, str]:
    if not _SASL_EXTENSION_PATTERN.fullmatch(text):
        raise InvalidInputError("--kafka-sasl-extension must be NAME=VALUE in ASCII; NAME is letters, other than auth")
    name, _, value = text.partition("=")
    return name, value


def _parse_compression(text: str) -> str | None:
    if (codec := text.lower()) not in _COMPRESSION_CODECS:
        raise InvalidInputError(f"--kafka-compression {text!r} must be one of {', '.join(_COMPRESSION_CODECS)}")
    return None if codec == "none" else codec
