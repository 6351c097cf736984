"""Responses and errors of the API server."""

from typing import NamedTuple

import msgspec

from trimtab.errors import UnavailableError
from trimtab.kube.conversion.common import sanitize_message


class _ErrorStatus(msgspec.Struct):
    message: str


class ApiResponse(NamedTuple):
    status: int
    body: bytes = b""
    retry_after_s: float | None = None

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def message(self) -> str:
        """The server's reason for a failure, on one line."""
        try:
            return sanitize_message(" ".join(msgspec.json.decode(self.body, type=_ErrorStatus).message.split()))
        except ValueError:
            return f"HTTP status {self.status}"


class ApiStatusError(UnavailableError):
    """The server responded with an error status. `operation` completes the message "cannot ..."."""

    def __init__(self, operation: str, response: ApiResponse) -> None:
        causes = {401: "the cluster rejects the credentials", 403: f"permission denied: {response.message}"}
        super().__init__(f"cannot {operation}: {causes.get(response.status, response.message)}")
        self.status = response.status
        self.retry_after_s = response.retry_after_s


class RequestAbortedError(UnavailableError):
    """The request was aborted before it was fully sent, so it had no effect."""
