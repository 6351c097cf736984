"""Errors that a user can act on. The command line prints them as one line, with no traceback."""


class TrimtabError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class InvalidInputError(TrimtabError, ValueError):
    """A file, flag, object or record is invalid."""


class UnavailableError(TrimtabError):
    """The cluster, the broker or the store is unreachable, or rejects the request."""


class AccessDeniedError(UnavailableError):
    """The server rejects the credentials. A retry fails until the permission is granted."""


class RequestTimeoutError(UnavailableError):
    """The server or this process was too slow, which does not imply a wrong address or a missing permission."""
