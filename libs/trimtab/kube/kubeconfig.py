"""Reads, merges and validates kubeconfig files, as client-go's `clientcmd` does. No error quotes a credential."""

import base64
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import yaml
from msgspec import Struct, field

from trimtab.errors import InvalidInputError
from trimtab.files.reader import read_utf8
from trimtab.files.safe_yaml import load_documents, remove_nulls
from trimtab.units import MIB

_MAX_FILE_BYTES = 64 * MIB
_PRINTABLE_KEY = re.compile(
    r"[A-Za-z_-]{1,32}"
)  # Any other key may be a credential that lacks a space after its colon.

_NamedEntry = dict[str, Any]  # Validated only if the selected context refers to it.
SectionT = TypeVar("SectionT", bound=Struct)


class _Section(Struct, rename="kebab"):
    pass


class _Extension(_Section):
    name: str = ""
    extension: Any = None


class Cluster(_Section):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    min_connection_pool_size: int = 0  # Tunes HTTP/2 multiplexing. Over HTTP/1.1, concurrent requests share nothing.
    extensions: tuple[_Extension, ...] = ()

    def __post_init__(self) -> None:
        if not self.server:
            raise ValueError("server is not set")
        if self.insecure_skip_tls_verify and (self.certificate_authority or self.certificate_authority_data):
            raise ValueError("set insecure-skip-tls-verify or a certificate authority, not both")


class _EnvironmentVariable(_Section):
    name: str
    value: str = ""


class ExecConfig(Struct, rename="camel"):
    command: str
    api_version: Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"]
    args: tuple[str, ...] = ()
    env: tuple[_EnvironmentVariable, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["", "Never", "IfAvailable", "Always"] = ""  # Empty means IfAvailable.


class _AuthProvider(_Section):
    name: str
    config: dict[str, str] = {}


class User(_Section):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}
    username: str = ""
    password: str = ""
    auth_provider: _AuthProvider | None = None
    exec: ExecConfig | None = None
    extensions: tuple[_Extension, ...] = ()

    def __post_init__(self) -> None:
        if (self.token or self.token_file) and (self.username or self.password):
            raise ValueError("set a token or a username and password, not both")
        if self.password and not self.username:
            raise ValueError("password requires username")
        if self.exec and self.auth_provider:
            raise ValueError("set exec or auth-provider, not both")
        if self.auth_provider and self.auth_provider.name != "oidc":
            raise ValueError(
                f"auth-provider {self.auth_provider.name} is not supported by kubectl either;"
                " use an exec plugin, such as gke-gcloud-auth-plugin or kubelogin"
            )
        if self.has_client_certificate and not (self.client_key or self.client_key_data):
            raise ValueError("a client certificate requires client-key or client-key-data")
        if (self.as_uid or self.as_groups or self.as_user_extra) and not self.as_user:
            raise ValueError("as-uid, as-groups and as-user-extra require as")

    @property
    def has_client_certificate(self) -> bool:
        return bool(self.client_certificate or self.client_certificate_data)


class _Context(_Section):
    cluster: str = ""
    user: str = ""
    namespace: str = ""
    extensions: tuple[_Extension, ...] = ()


class _Document(_Section):
    api_version: Literal["", "v1"] = field(default="", name="apiVersion")
    kind: Literal["", "Config"] = ""
    current_context: str = ""
    clusters: tuple[_NamedEntry, ...] = ()
    users: tuple[_NamedEntry, ...] = ()
    contexts: tuple[_NamedEntry, ...] = ()


class EntryLocation(NamedTuple):
    path: Path
    kind: str  # cluster, user or context
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name} in the kubeconfig {self.path}"

    def resolve_path(self, reference: str) -> Path:
        """A relative `reference` is relative to the file that defines the entry."""
        return Path(os.path.normpath(self.path.absolute().parent / reference))

    def read_pem(self, key: str, reference: str, base64_data: str) -> bytes:
        """Return the content of the field `key`, which is a path, or of `key`-data. Empty if neither is set."""
        if reference and base64_data:
            raise InvalidInputError(f"{self}: set {key} or {key}-data, not both")
        try:
            pem = (
                self.resolve_path(reference).read_bytes()
                if reference
                else base64.b64decode("".join(base64_data.split()), validate=True)
            )
        except OSError as error:  # The path is omitted, since a key is sometimes pasted in its place.
            raise InvalidInputError(f"{self}: cannot read the file of {key}: {error.strerror}") from None
        except ValueError:
            raise InvalidInputError(f"{self}: {key}-data is not base64") from None
        if reference and not pem:
            raise InvalidInputError(f"{self}: the file of {key} is empty")
        return pem


class SelectedContext(NamedTuple):
    name: str
    namespace: str
    cluster: Cluster
    cluster_location: EntryLocation
    user: User
    user_location: EntryLocation
    warnings: tuple[str, ...]


class MergedKubeconfig:
    """The first file that sets the current context or defines a name wins. Entries are never merged field by field."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._display_name = f"the kubeconfig {os.pathsep.join(map(str, paths))}"
        self._current_context = ""
        self._entries: dict[tuple[str, str], tuple[_NamedEntry, EntryLocation]] = {}
        for path in paths:
            document = _convert_section(remove_nulls(_read_document(path)), _Document, f"the kubeconfig {path}")
            self._current_context = self._current_context or document.current_context
            for kind in ("cluster", "user", "context"):
                self._add_entries(getattr(document, f"{kind}s"), kind, path)

    @property
    def is_empty(self) -> bool:
        return not self._entries and not self._current_context

    def select_context(self, requested_name: str | None) -> SelectedContext:
        name = requested_name or self._current_context
        if not name or ("context", name) not in self._entries:
            problem = f"has no context {name}" if name else "has no current context"
            names = ", ".join(entry_name for kind, entry_name in self._entries if kind == "context")
            remedy = f"pass --context with one of {names}" if names else "add one"
            raise InvalidInputError(f"{self._display_name} {problem}; {remedy}")
        warnings: list[str] = []
        context, location = self._convert_entry("context", name, _Context, warnings)
        cluster, cluster_location = self._convert_entry("cluster", context.cluster, Cluster, warnings)
        if context.user or ("user", "") in self._entries:
            user, user_location = self._convert_entry("user", context.user, User, warnings)
        else:
            user, user_location = User(), location
        return SelectedContext(
            name, context.namespace or "default", cluster, cluster_location, user, user_location, tuple(warnings)
        )

    def _add_entries(self, entries: Sequence[_NamedEntry], kind: str, path: Path) -> None:
        seen_names = set()
        for entry in entries:
            location = EntryLocation(path, kind, str(entry.get("name", "")))
            if location.name in seen_names:
                raise InvalidInputError(f"{location} is defined twice")
            seen_names.add(location.name)
            self._entries.setdefault((kind, location.name), (entry, location))

    def _convert_entry(
        self, kind: str, name: str, section_type: type[SectionT], warnings: list[str]
    ) -> tuple[SectionT, EntryLocation]:
        if (kind, name) not in self._entries:
            raise InvalidInputError(f"{self._display_name} has no {kind} {name!r}, which the context refers to")
        entry, location = self._entries[kind, name]
        if misplaced_keys := sorted(entry.keys() & set(section_type.__struct_encode_fields__) - {kind}):
            raise InvalidInputError(f"{location}: {misplaced_keys[0]} belongs under {kind}; check its indentation")
        content = entry.get(kind, {})
        section = _convert_section(content, section_type, str(location))
        warnings += (f"{location}: {key} is unknown, also to kubectl" for key in _iter_unknown_keys(content, section))
        return section, location


def save_auth_provider_config(user_location: EntryLocation, updates: dict[str, str]) -> None:
    """Apply `updates` to the user's `auth-provider.config`. Writes in place, since the file may be a bind mount."""
    document = _read_document(user_location.path)
    for entry in document.get("users") or ():
        provider = (entry.get("user") or {}).get("auth-provider")
        if provider and entry.get("name") == user_location.name:
            provider["config"] = (provider.get("config") or {}) | updates
    try:
        user_location.path.write_text(yaml.safe_dump(document, sort_keys=False))
    except OSError as error:
        raise InvalidInputError(f"{user_location}: cannot save the refreshed token: {error.strerror}") from None


def _read_document(path: Path) -> Any:
    documents = load_documents(read_utf8(path, _MAX_FILE_BYTES), "", allow_duplicate_keys=True)
    try:
        return next((document.content for document in documents), {})
    except InvalidInputError as error:  # The parser's message may quote a credential.
        line_match = re.search(r"line [0-9]+", str(error))
        position = f" at {line_match[0]}" if line_match else ""
        raise InvalidInputError(f"the kubeconfig {path} is not valid YAML{position}") from None


def _convert_section(content: Any, section_type: type[SectionT], display_name: str) -> SectionT:
    try:
        return msgspec.convert(content, section_type)
    except msgspec.ValidationError as error:  # It names types and fields, and quotes only the value of an enum.
        problem = str(error).replace("`$.", "`")
        raise InvalidInputError(f"{display_name}: {problem[0].lower()}{problem[1:]}") from None


def _iter_unknown_keys(content: dict[str, Any], section: Struct) -> Iterator[str]:
    attribute_names = dict(zip(section.__struct_encode_fields__, section.__struct_fields__, strict=True))
    for key, value in content.items():
        if key not in attribute_names:
            yield f"the key {key}" if _PRINTABLE_KEY.fullmatch(key) else "a key"
        elif isinstance(subsection := getattr(section, attribute_names[key]), Struct):
            yield from _iter_unknown_keys(value, subsection)
