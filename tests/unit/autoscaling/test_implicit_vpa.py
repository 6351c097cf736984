"""The label `trimtab.io/update-mode`, its annotations, and `--default-update-mode`."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, build_deployment, build_pod_spec, build_replica
from tests.support.labelled_cluster import LabelledCluster, build_labelled_namespace, get_cpu_request
from tests.support.recommender_fixture import build_vpa
from trimtab.analysis import cluster_plan
from trimtab.api.annotations import MAX_ALLOWED
from trimtab.api.labels import UPDATE_MODE_LABEL
from trimtab.api.objects import Owner, Resources
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.selectors import build_selector
from trimtab.cluster.view import ClusterView
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings
from trimtab.units import GIB, MIB
from trimtab_cli.flags.settings import SettingsOverrides


def build_labels(mode):
    return {UPDATE_MODE_LABEL: mode} if mode else {}


def build_sizer(*objects, default_mode=""):
    return PodSizer(ClusterView.from_objects(objects), Settings(default_update_mode=default_mode))


def resolve_mode(*objects, default_mode=""):
    """Return the mode of the last of `objects`, which is a pod."""
    policy = build_sizer(*objects, default_mode=default_mode).get_policy(objects[-1])
    return policy and policy.update_mode


@pytest.mark.parametrize(
    ("default_mode", "namespace_mode", "workload_mode", "vpa_fields", "expected"),
    [
        ("", None, None, None, None),
        ("Auto", None, None, None, "Recreate"),
        ("Recreate", "InPlace", None, None, "InPlace"),
        ("Recreate", "Off", None, None, None),
        ("Recreate", "InPlace", "Initial", None, "Initial"),
        ("", "InPlace", "Off", None, None),
        ("", "Off", "InPlace", None, "InPlace"),
        ("", "typo", "InPlace", None, "InPlace"),
        ("Recreate", "InPlace", "typo", None, None),
        ("Recreate", "InPlace", "InPlace", {"update_mode": "Initial"}, "Initial"),
        ("Recreate", "InPlace", "InPlace", {"update_mode": "Off"}, None),
        ("", None, "InPlace", {"update_mode": "Off", "validation_error": "invalid"}, None),
        ("", None, "InPlace", {"update_mode": "Off", "target": None, "selector": build_selector()}, None),
        ("", None, "InPlace", {"update_mode": "Off", "target": WEB._replace(kind="ReplicaSet", name="web-1")}, None),
    ],
)
def test_nearest_setting_wins(default_mode, namespace_mode, workload_mode, vpa_fields, expected):
    vpas = [build_vpa(**vpa_fields)] if vpa_fields else []
    workload = build_deployment("a1", labels=build_labels(workload_mode))
    namespace = build_labelled_namespace(namespace_mode)
    assert resolve_mode(namespace, *vpas, *workload, default_mode=default_mode) == expected


def test_label_on_pod_template_counts_for_its_workload():
    workload = build_deployment("a1", template_labels=build_labels("Off"))
    assert resolve_mode(*workload, default_mode="InPlace") is None


@pytest.mark.parametrize("name", ["kube-system", "trimtab"])
def test_system_namespaces_need_a_label(name):
    workload = build_deployment("a1", namespace=name)
    assert resolve_mode(*workload, default_mode="InPlace") is None
    assert resolve_mode(build_labelled_namespace("InPlace", name), *workload) == "InPlace"


@pytest.mark.parametrize(
    ("owner_kind", "pod_mode", "expected"),
    [(None, None, "InPlace"), ("Node", None, None), ("Database", None, None), ("Database", "Initial", "Initial")],
)
def test_unwatched_owner_and_static_pod_inherit_nothing(owner_kind, pod_mode, expected):
    pod = build_replica("db-0", "a1", owner=owner_kind and Owner(owner_kind, "db", "db"), labels=build_labels(pod_mode))
    assert resolve_mode(build_labelled_namespace("InPlace"), pod) == expected


def test_each_annotation_comes_from_nearest_scope():
    namespace = build_labelled_namespace(
        "InPlace", min_allowed="cpu=50m, memory=64Mi", max_allowed="cpu=1", controlled_resources="cpu"
    )
    workload = build_deployment("a1", annotations={MAX_ALLOWED: "cpu=2,memory=1Gi"})
    policy = build_sizer(namespace, *workload).get_policy(workload[-1]).get_container_policy("app")
    assert (policy.min_allowed, policy.max_allowed) == (Resources(50, 64 * MIB), Resources(2000, GIB))
    assert policy.controlled_resources == ("cpu",)


@pytest.mark.parametrize(
    ("mode", "annotations", "expected"),
    [
        ("inplace", {}, "trimtab.io/update-mode must be one of Off, Initial"),
        ("", {}, "not ''"),
        ("InPlace", {"min_allowed": "100m"}, "trimtab.io/min-allowed must be like"),
        ("InPlace", {"max_allowed": "memory=512"}, "not 'memory=512'"),
        ("InPlace", {"max_allowed": "memory=512m"}, "not 'memory=512m'"),
        ("InPlace", {"max_allowed": "cpu=-1"}, "not 'cpu=-1'"),
        ("InPlace", {"max_allowed": "gpu=1"}, "not 'gpu=1'"),
        ("InPlace", {"min_allowed": "cpu=2", "max_allowed": "cpu=1"}, "cpu is higher in trimtab.io/min-allowed"),
        ("InPlace", {"controlled_resources": "cpus"}, "controlled-resources must be"),
        ("InPlace", {"min_allowed": "cpu=100"}, "must be under 50 cores"),
        ("InPlace", {"controlled_values": "Limits"}, "controlled-values must be"),
    ],
)
def test_invalid_value_sizes_nothing_and_is_reported(mode, annotations, expected):
    workload = build_deployment("a1")
    sizer = build_sizer(build_labelled_namespace(mode, **annotations), *workload, default_mode="Recreate")
    refusal = sizer.evaluate_resize(workload[-1], 0.0)
    assert sizer.get_policy(workload[-1]) is None
    assert refusal.code == "invalid-policy" and expected in refusal.reason and "namespace shop" in refusal.reason


def test_annotations_may_be_yaml_block_scalars():
    workload = build_deployment("a1")
    annotations = {"min_allowed": "cpu=100m\nmemory=1Gi,\n", "controlled_values": "RequestsOnly\n"}
    sizer = build_sizer(build_labelled_namespace("InPlace", **annotations), *workload)
    policy = sizer.get_policy(workload[-1]).get_container_policy("app")
    assert (policy.min_allowed.cpu_millicores, policy.min_allowed.memory_bytes) == (100, GIB) and policy.requests_only


def test_invalid_default_mode_is_rejected():
    with pytest.raises(InvalidInputError, match=r"--default-update-mode must be one of .* not 'on'"):
        SettingsOverrides({"default_update_mode": "on"}).apply_to(Settings())


def test_adding_editing_and_removing_label_takes_effect():
    cluster = LabelledCluster(*build_deployment("a1", template=build_pod_spec(100, GIB))).send_history().run(1)
    (pod,) = cluster.list_pods()

    def admit_under(namespace):
        cluster.put_object(namespace)
        return get_cpu_request(cluster.run(1).admit_replica(pod))

    assert get_cpu_request(cluster.admit_replica(pod)) == 100
    assert admit_under(build_labelled_namespace("Initial")) >= 200
    assert admit_under(build_labelled_namespace("Initial", max_allowed="cpu=150m")) == 150
    assert admit_under(build_labelled_namespace(None)) == 100
    assert cluster.calls == []


def test_offline_plan_expects_replacements_to_keep_the_current_size():
    *owners, pod = build_deployment("a1", template=build_pod_spec(1000))
    pod = replace(pod, spec=build_pod_spec(200))
    view = ClusterView.from_objects([build_labelled_namespace("InPlace"), *owners, pod])
    assert (
        get_cpu_request(cluster_plan.build_offline_sizer(view, Settings()).mutate_pod(build_replacement(view, pod)))
        == 200
    )
