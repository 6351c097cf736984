"""Where the webhook serves, and how the API server comes to trust it."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from trimtab.errors import InvalidInputError

WEBHOOK_PATH = "/admit"


@dataclass(frozen=True)
class WebhookOptions:
    url: str | None = None  # outside a cluster: serve there, and register it
    service: str | None = None  # inside one: the Service that the chart's webhook configuration names
    host: str | None = None  # the address to bind; by default the URL's host, or every interface behind a Service
    port: int = 8443  # behind a Service
    configuration: str = "trimtab"
    secret: str = "trimtab-webhook"
    cert_dir: Path | None = None  # holds tls.crt and tls.key from another issuer, and perhaps ca.crt

    def __post_init__(self) -> None:
        if self.url and self.service:
            raise InvalidInputError("give --webhook-url outside a cluster or --webhook-service inside one, not both")
        if not 0 < self.port < 2**16:
            raise InvalidInputError(f"--webhook-target-port must be from 1 to 65535, not {self.port}")
        if self.url:
            _parse_host_and_port(self.url)

    @property
    def is_enabled(self) -> bool:
        return bool(self.url or self.service)

    def get_bind_address(self) -> tuple[str | None, int]:
        if not self.url:
            return self.host, self.port
        host, port = _parse_host_and_port(self.url)
        return self.host or host, port

    def get_server_name(self, namespace: str) -> str:
        """Return the name that the API server verifies against the certificate."""
        return _parse_host_and_port(self.url)[0] if self.url else f"{self.service}.{namespace}.svc"


def _parse_host_and_port(url: str) -> tuple[str, int]:
    error = InvalidInputError("--webhook-url must have the form https://HOST:PORT")
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise error from None
    unsupported_parts = (parts.path.strip("/"), parts.query, parts.fragment, parts.username)
    if parts.scheme != "https" or not host or not host.isascii() or port == 0 or any(unsupported_parts):
        raise error
    return host, port or 443
