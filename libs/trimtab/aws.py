"""AWS credentials from botocore's default provider chain: the environment, profiles, IRSA and Pod Identity."""

import threading
from typing import Any

from trimtab.errors import UnavailableError


class AwsCredentialsProvider:
    """`flag` is the flag that requires the credentials, for error messages."""

    def __init__(self, flag: str) -> None:
        self._flag = flag
        self._credentials: Any = None
        self._lock = threading.Lock()

    def load_credentials(self) -> Any:
        """Return unexpired credentials, or raise `UnavailableError`. Blocks while botocore refreshes them."""
        from botocore.session import Session

        try:
            with self._lock:
                self._credentials = self._credentials or Session().get_credentials()
            credentials = self._credentials and self._credentials.get_frozen_credentials()
        except Exception as error:  # botocore's providers also raise `OSError`, `ValueError` and `RuntimeError`.
            raise UnavailableError(f"cannot load AWS credentials for {self._flag}: {error}") from error
        if not credentials:
            raise UnavailableError(f"{self._flag} needs AWS credentials, and none were found")
        return credentials
