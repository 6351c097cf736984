"""The WORKLOAD argument of `explain` and `restore`."""

from typing import NamedTuple

from trimtab.errors import InvalidInputError


class WorkloadName(NamedTuple):
    """A name as the user typed it: `kind` may be empty or a kubectl short name, and `name` may be that of a pod."""

    namespace: str
    name: str
    kind: str = ""

    @classmethod
    def from_argument(cls, text: str, namespace: str | None) -> "WorkloadName":
        """Parse `NAMESPACE/[KIND/]NAME`, or `[KIND/]NAME` if `namespace` is set."""
        parts = text.split("/")
        # `text` may repeat `namespace`.
        if namespace and len(parts) < 3 and (len(parts) == 1 or parts[0] != namespace):
            parts.insert(0, namespace)
        if len(parts) not in (2, 3) or not all(part.strip(".") for part in parts):
            raise InvalidInputError(
                f"{text!r} is not NAMESPACE/WORKLOAD, such as shop/web; or give the namespace with -n"
            )
        return cls(parts[0], parts[-1], parts[1] if len(parts) == 3 else "")
