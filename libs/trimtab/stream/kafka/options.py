"""The connection and topic options for Kafka."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.api.topics import Topic

if TYPE_CHECKING:  # Every command imports this module, so it must load quickly.
    import ssl

    from trimtab.stream.kafka.token_sources import TokenSource

DEFAULT_PARTITION_COUNT = 6
REQUEST_TIMEOUT_S = 10


@dataclass(frozen=True)
class KafkaOptions:
    hosts: str
    topic_prefix: str = "trimtab."
    partition_count: int | None = None  # `None` accepts the count of the existing topics
    replication_factor: int | None = None
    tls: bool = False
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    sasl_mechanism: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    session_timeout_s: float = 10.0
    token_source: "TokenSource | None" = None  # for the mechanism OAUTHBEARER
    sasl_extensions: Mapping[str, str] = field(default_factory=dict)
    compression: str | None = "zstd"

    def get_topic_name(self, topic: Topic) -> str:
        return self.topic_prefix + topic.value

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.hosts.split(",") if server.strip()]

    @cached_property
    def ssl_context(self) -> "ssl.SSLContext | None":
        from trimtab.stream.kafka.tls import ReloadingSslContext

        return ReloadingSslContext(self.ca_file, self.cert_file, self.key_file) if self.tls else None

    def build_client_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that every aiokafka client takes."""
        arguments: dict[str, Any] = {
            "bootstrap_servers": self.servers,
            "client_id": "trimtab",
            "request_timeout_ms": REQUEST_TIMEOUT_S * 1000,
            "retry_backoff_ms": 250,
            "security_protocol": ("SASL_" if self.sasl_mechanism else "") + ("SSL" if self.tls else "PLAINTEXT"),
            "ssl_context": self.ssl_context,
        }
        if self.sasl_mechanism:
            arguments |= {
                "sasl_mechanism": self.sasl_mechanism,
                "sasl_plain_username": self.username,
                "sasl_plain_password": self.password,
            }
        if self.token_source:
            from trimtab.stream.kafka.aiokafka_compat import TokenProvider  # embedded mode does not load aiokafka

            arguments["sasl_oauth_token_provider"] = TokenProvider(self.token_source, self.sasl_extensions)
        return arguments
