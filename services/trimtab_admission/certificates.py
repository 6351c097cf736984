"""The webhook's certificate: issuing it, renewing it and serving it."""

import ipaddress
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from trimtab.errors import InvalidInputError

LIFETIME = timedelta(days=365)
RENEW_BEFORE = LIFETIME / 3
_CLOCK_SKEW = timedelta(hours=1)


class TlsCredentials(NamedTuple):
    """Every field is PEM-encoded."""

    certificate: bytes
    key: bytes
    bundle: bytes  # The CA bundle that the API server must trust.


def renew_if_due(current_credentials: TlsCredentials | None, server_name: str, now_s: float) -> TlsCredentials:
    """Return `current_credentials` while they are valid for `server_name`, and otherwise new ones.

    The new bundle includes the previous certificate, which other replicas still present.
    """
    now = datetime.fromtimestamp(now_s, UTC)
    current_certificate = _parse_certificate(current_credentials) if current_credentials else None
    if (
        current_credentials
        and current_certificate
        and current_credentials.certificate in current_credentials.bundle
        and _is_valid_for(current_certificate, server_name, now)
    ):
        return current_credentials
    certificate, key = _issue_certificate(server_name, now)
    return TlsCredentials(
        certificate,
        key,
        certificate + (current_credentials.certificate if current_credentials and current_certificate else b""),
    )


def read_credentials(directory: Path) -> TlsCredentials:
    try:
        certificate, key = (directory / "tls.crt").read_bytes(), (directory / "tls.key").read_bytes()
        ca_path = directory / "ca.crt"
        return TlsCredentials(certificate, key, ca_path.read_bytes() if ca_path.exists() else certificate)
    except OSError as error:
        raise InvalidInputError(f"cannot read the webhook's certificate {error.filename}: {error.strerror}") from error


class ServerTls:
    """One context for the life of the server, so that a new certificate needs no restart."""

    def __init__(self) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.certificate: bytes | None = None

    def load_credentials(self, credentials: TlsCredentials) -> None:
        if credentials.certificate == self.certificate:
            return
        with tempfile.NamedTemporaryFile(suffix=".pem") as file:
            file.write(credentials.key + b"\n" + credentials.certificate)
            file.flush()
            try:
                # A failed load leaves a context unusable, so a temporary context validates the files first.
                for context in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.context):
                    context.load_cert_chain(file.name, password="")
            except ssl.SSLError as error:
                raise InvalidInputError(
                    "the webhook's tls.crt and tls.key are not a certificate and its key in PEM"
                ) from error
        self.certificate = credentials.certificate


def _parse_certificate(credentials: TlsCredentials) -> x509.Certificate | None:
    try:
        certificate = x509.load_pem_x509_certificate(credentials.certificate)
        key = serialization.load_pem_private_key(credentials.key, None)
    except (ValueError, TypeError):
        return None
    return certificate if key.public_key() == certificate.public_key() else None


def _is_valid_for(certificate: x509.Certificate, server_name: str, now: datetime) -> bool:
    names = (
        extension.value
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
    )
    return _build_general_name(server_name) in next(names, ()) and now < certificate.not_valid_after_utc - RENEW_BEFORE


def _build_general_name(server_name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(server_name))
    except ValueError:
        return x509.DNSName(server_name)


def _issue_certificate(server_name: str, now: datetime) -> tuple[bytes, bytes]:
    """Return a self-signed certificate and its key. With no CA, no key exists that could sign another certificate."""
    key, serial = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number()
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"trimtab-webhook-{serial % 16**8:08x}")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), serial)
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([_build_general_name(server_name)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem), private_key_pem
