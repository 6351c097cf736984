"""A reader of the API server's audit log."""

import io
from dataclasses import dataclass
from datetime import datetime

import orjson

SYSTEM_USERS = ["system:apiserver", "scheduler", "controller-manager", "kubelet", "harness"]
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "Request", "resources": [{"group": "", "resources": ["pods/eviction", "pods/resize"]}]},
        {"level": "None", "users": SYSTEM_USERS},
        {"level": "Metadata"},
    ],
}


@dataclass(frozen=True)
class AuditEvent:
    time_s: float
    user: str
    verb: str
    resource: str
    """Includes the subresource, as in `pods/eviction`."""
    namespace: str | None
    name: str | None
    status: int
    dry_run: bool
    body: object
    """The request body. Logged only for evictions and resizes."""


class AuditLog:
    """Every eviction and resize, and every other call that came from outside the control plane and the harness."""

    def __init__(self, file):
        self._file = file
        self._read_bytes = 0
        self._calls = []

    def list_calls(self, **filters):
        """Return the logged calls whose fields equal `filters`, such as `user="trimtab", status=403`."""
        with self._file.open("rb") as log:
            log.seek(self._read_bytes)
            # Read once: iterating over the file could yield the rest of a partially written line as a separate line.
            for line in io.BytesIO(log.read()):
                if line.endswith(b"\n"):
                    self._read_bytes += len(line)
                    event = orjson.loads(line)
                    # A watch is logged when it starts and again when it ends.
                    if event["stage"] == "ResponseStarted" or not _is_successful_watch(event):
                        self._calls.append(_parse_event(event))
        return [call for call in self._calls if all(getattr(call, key) == value for key, value in filters.items())]

    def list_writes(self, **filters):
        """Return every write request, including rejected ones and dry runs."""
        return [call for call in self.list_calls(**filters) if call.verb not in ("get", "list", "watch")]

    def list_evictions(self, **filters):
        """Return the successful evictions, excluding dry runs."""
        return self.list_calls(resource="pods/eviction", status=201, dry_run=False, **filters)

    def list_resizes(self, **filters):
        """Return the in-place resizes that the API server accepted."""
        return self.list_writes(resource="pods/resize", status=200, dry_run=False, **filters)


def _is_successful_watch(event):
    return event["verb"] == "watch" and event.get("responseStatus", {}).get("code") == 200


def _parse_event(event):
    object_ref, body = event.get("objectRef", {}), event.get("requestObject")
    options = body.get("deleteOptions", {}) if isinstance(body, dict) else {}
    return AuditEvent(
        time_s=datetime.fromisoformat(event["requestReceivedTimestamp"]).timestamp(),
        user=event["user"].get("username", ""),
        verb=event["verb"],
        resource="/".join(filter(None, [object_ref.get("resource"), object_ref.get("subresource")]))
        or event["requestURI"],
        namespace=object_ref.get("namespace"),
        name=object_ref.get("name"),
        status=event.get("responseStatus", {}).get("code", 0),
        dry_run="dryRun=" in event["requestURI"] or bool(options.get("dryRun")),
        body=body,
    )
