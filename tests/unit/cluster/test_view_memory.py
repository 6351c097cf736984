"""A view's memory is proportional to the size of the cluster, and does not grow over time."""

import weakref

from msgspec.structs import replace

from tests.support.api_builders import build_deployment, build_node, build_pod_spec, build_record, build_replica
from trimtab.api import codec
from trimtab.api.objects import Container
from trimtab.cluster import interning
from trimtab.cluster.cpython_compat import delete_unreferenced_entries
from trimtab.cluster.view import ClusterView


def copy_via_codec(item):
    return codec.decode_record(codec.encode_record(build_record(item))).body


def store_object(view, item):
    view.store_object(item.kind, item.namespace, item.name, item)
    return item


def test_intern_pool_frees_unused_specs_and_keeps_used_ones():
    view = ClusterView.from_objects(build_deployment("web"))
    long_lived_pod = store_object(view, copy_via_codec(build_replica("long-lived", "a1")))
    initial_pool_size = len(interning._pool)
    for index in range(15_000):
        store_object(
            view,
            replace(
                long_lived_pod, name="job", spec=replace(build_pod_spec(), containers=(Container(f"run-{index}"),))
            ),
        )
    assert len(interning._pool) < initial_pool_size + 15_000  # Each iteration interned two values.
    assert store_object(view, copy_via_codec(replace(long_lived_pod, namespace="other"))).spec is long_lived_pod.spec


def test_node_deleted_before_its_pods_leaves_no_load_entry():
    view = ClusterView.from_objects([build_node("a1"), build_node("a2"), build_replica("web-1", "a1")])
    view.store_object("Node", "", "a1", None)
    view.store_object("Pod", "shop", "web-1", None)
    assert list(view.iter_nodes_with_changed_load(0)) == ["a2"]


def test_unreferenced_view_is_freed_immediately():
    view = ClusterView.from_objects(build_deployment("web"))
    view_reference = weakref.ref(view)
    del view
    assert view_reference() is None


def test_reference_count_sweep_deletes_exactly_unreferenced_entries():
    """The contract with CPython: one reference from outside the pool is enough to keep an entry."""
    referenced = Container("referenced")
    pool = {container: container for container in (referenced, Container("unreferenced"))}
    delete_unreferenced_entries(pool)
    assert list(pool) == [referenced]
