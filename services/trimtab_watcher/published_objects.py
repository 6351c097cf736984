"""The names of the objects that the topics hold, whichever watcher published them."""

from collections.abc import Iterator

from trimtab.api.objects import KubeObject
from trimtab.api.records import ObjectDeleted, RecordBody
from trimtab.cluster.freshness import ObjectName


class PublishedObjects:
    """Lets a watcher delete what an earlier watcher published, at a tenth of the memory of a `ClusterView`."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, dict[str, None]]] = {}  # by kind and namespace; a set is twice the size

    def observe_record(self, body: RecordBody) -> None:
        if isinstance(body, KubeObject):
            self._get_sibling_names(body)[body.name] = None
        elif isinstance(body, ObjectDeleted) and (names := self._names.get(body.kind, {}).get(body.namespace)):
            names.pop(body.name, None)
            if not names:
                del self._names[body.kind][body.namespace]

    def add_object(self, item: KubeObject) -> None:
        """Add `item` before it is published, replacing an equal name so that the string is shared with the view."""
        names = self._get_sibling_names(item)
        names.pop(item.name, None)
        names[item.name] = None

    def get_kind_scopes(self) -> dict[str, bool]:
        """Return, for each published kind, whether it is namespaced."""
        return {kind: "" not in namespaces for kind, namespaces in self._names.items() if namespaces}

    def iter_names(self, kind: str) -> Iterator[ObjectName]:
        return ((namespace, name) for namespace, names in self._names.get(kind, {}).items() for name in names)

    def _get_sibling_names(self, item: KubeObject) -> dict[str, None]:
        return self._names.setdefault(item.kind, {}).setdefault(item.namespace, {})
