"""Parsing of descheduler policy files, and the effect of each argument on the planned moves."""

import copy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.harness.objects import build_descheduler_policy
from tests.support.api_builders import WEB, build_deployment, build_nodes, build_pod_spec, build_spread_constraint
from tests.support.spread_planning import compute_report, update_pods
from trimtab.api.annotations import EXEMPT
from trimtab.api.cluster_scoped import Namespace, PersistentVolume, PriorityClass
from trimtab.api.objects import PersistentVolumeClaim
from trimtab.cluster.exemption import check_exemption
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.default_evictor import EVICT_ANNOTATION, PREFER_NO_EVICTION_ANNOTATION
from trimtab.descheduling.policy import SPREAD_PLUGIN
from trimtab.descheduling.policy_file import parse_policy
from trimtab.descheduling.policy_resolver import REBALANCE_POLICY, resolve_descheduler_policy
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings

FULL_POLICY = build_descheduler_policy(
    evictor={
        "labelSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": ["web"]}]},
        "namespaceLabelSelector": {"matchLabels": {"team": "a"}},
        "nodeFit": True,
        "nodeSelector": "pool=main",
        "priorityThreshold": {"value": 1000},
        "minReplicas": 2,
        "minPodAge": "5m",
        "noEvictionPolicy": "Mandatory",
        "podProtections": {
            "defaultDisabled": ["PodsWithLocalStorage"],
            "extraEnabled": ["PodsWithPVC"],
            "config": {"PodsWithPVC": {"protectedStorageClasses": [{"name": "slow"}]}},
        },
    },
    spread_args={"namespaces": {"exclude": ["kube-system"]}, "topologyBalanceNodeFit": True},
    nodeSelector="pool in (main,spare)",
    maxNoOfPodsToEvictPerNode=1,
    maxNoOfPodsToEvictPerNamespace=2,
    maxNoOfPodsToEvictTotal=3,
    gracePeriodSeconds=4,
)


def parse_document(document):
    return parse_policy(yaml.safe_dump(document))


def count_moves(document, *, template=None, is_hard=True, **pod_fields):
    """Return the number of moves that the policy `document` allows for three pods in one zone."""
    constraints = (build_spread_constraint(is_hard=is_hard),)
    template = replace(template or build_pod_spec(), topology_spread_constraints=constraints)
    objects = [
        *build_nodes(),
        *update_pods(build_deployment("a1 a2 a2", template=template), **pod_fields),
        Namespace(name="shop", labels={"team": "a"}),
        PriorityClass(name="high", value=100),
        PersistentVolumeClaim(name="data", namespace="shop", volume_name="volume", storage_class="fast"),
        PersistentVolume(name="volume"),
    ]
    return len(compute_report(*objects, policy=parse_document(document), now_s=600.0).moves)


def build_storage_class_protection(name):
    config = {"PodsWithPVC": {"protectedStorageClasses": [{"name": name}]}}
    return {"podProtections": {"extraEnabled": ["PodsWithPVC"], "config": config}}


LOCAL_STORAGE_PODS = {"template": build_pod_spec(has_local_storage=True)}
PVC_PODS = {"pvc_names": ("data",)}
CRITICAL_PODS = {"template": build_pod_spec(priority=2_000_000_000)}
HIGH_PRIORITY_PODS = {"template": build_pod_spec(priority=100)}


@pytest.mark.parametrize(
    "evictor_args, pod_options, expected_move_count",
    [
        ({}, LOCAL_STORAGE_PODS, 0),
        ({"evictLocalStoragePods": True}, LOCAL_STORAGE_PODS, 2),
        ({"podProtections": {"defaultDisabled": ["PodsWithLocalStorage"]}}, LOCAL_STORAGE_PODS, 2),
        ({}, LOCAL_STORAGE_PODS | {"annotations": {EVICT_ANNOTATION: "false"}}, 2),
        ({}, {"annotations": {EVICT_ANNOTATION: "", EXEMPT: "true"}}, 0),
        ({}, CRITICAL_PODS, 0),
        ({"evictSystemCriticalPods": True, "priorityThreshold": {"value": 1}}, CRITICAL_PODS, 2),
        ({"priorityThreshold": {"value": 101}}, HIGH_PRIORITY_PODS, 2),
        ({"priorityThreshold": {"value": 0}}, {}, 0),
        ({"priorityThreshold": {"name": "high"}}, HIGH_PRIORITY_PODS, 0),
        ({"priorityThreshold": {"name": "high"}}, {}, 2),
        ({"priorityThreshold": {"name": "missing"}}, {}, 0),
        ({}, PVC_PODS, 2),
        ({"ignorePvcPods": True}, PVC_PODS, 0),
        (build_storage_class_protection("fast"), PVC_PODS, 0),
        (build_storage_class_protection("slow"), PVC_PODS, 2),
        ({"ignorePodsWithoutPDB": True}, {}, 0),
        ({"minReplicas": 3}, {}, 2),
        ({"minReplicas": 4}, {}, 0),
        ({"minPodAge": "10m"}, {}, 2),
        ({"minPodAge": "10m1s"}, {}, 0),
        ({}, {"annotations": {PREFER_NO_EVICTION_ANNOTATION: ""}}, 2),
        ({"noEvictionPolicy": "Mandatory"}, {"annotations": {PREFER_NO_EVICTION_ANNOTATION: ""}}, 0),
        ({"labelSelector": {"matchLabels": {"app": "api"}}}, {}, 0),
        ({"namespaceLabelSelector": {"matchLabels": {"team": "a"}}}, {}, 2),
        ({"namespaceLabelSelector": {"matchLabels": {"team": "b"}}}, {"annotations": {EVICT_ANNOTATION: ""}}, 0),
        ({"nodeSelector": "topology.kubernetes.io/zone=b"}, {}, 2),
        ({"nodeSelector": "topology.kubernetes.io/zone=b", "nodeFit": True}, {}, 1),
    ],
)
def test_default_evictor_argument_controls_moves(evictor_args, pod_options, expected_move_count):
    assert count_moves(build_descheduler_policy(evictor=evictor_args), **pod_options) == expected_move_count


@pytest.mark.parametrize(
    "policy_options, expected_move_count",
    [
        ({"spread_args": {"constraints": None}}, 2),
        ({"spread_args": {"constraints": ["ScheduleAnyway"]}}, 0),
        ({"spread_args": {"namespaces": {"include": ["shop"]}}}, 2),
        ({"spread_args": {"namespaces": {"include": ["other"]}}}, 0),
        ({"spread_args": {"namespaces": {"exclude": ["shop"]}}}, 0),
        ({"spread_args": {"labelSelector": {"matchLabels": {"app": "api"}}}}, 0),
        ({"nodeSelector": "topology.kubernetes.io/zone!=c"}, 1),
        ({"nodeSelector": "topology.kubernetes.io/zone!=a"}, 0),
        ({"maxNoOfPodsToEvictPerNode": 0}, 0),
        ({"maxNoOfPodsToEvictTotal": 1}, 2),
    ],
)
def test_plugin_and_top_level_arguments_control_moves(policy_options, expected_move_count):
    assert count_moves(build_descheduler_policy(**policy_options)) == expected_move_count


def test_soft_constraints_require_opt_in():
    assert count_moves(build_descheduler_policy(spread_args={"constraints": []}), is_hard=False) == 0


def test_profiles_are_evaluated_independently():
    document = build_descheduler_policy(spread_args={"namespaces": {"include": ["other"]}})
    document["profiles"] += build_descheduler_policy(spread_args={"constraints": ["DoNotSchedule"]})["profiles"]
    assert (count_moves(document), count_moves(document, is_hard=False)) == (2, 0)


def test_parser_reads_limits_and_warns_of_unsupported_plugin():
    document = copy.deepcopy(FULL_POLICY)
    document["profiles"][0]["pluginConfig"].append({"name": "CustomPlugin", "args": {"threshold": 1}})
    document["profiles"][0]["plugins"]["deschedule"] = {"enabled": ["CustomPlugin"]}
    policy = parse_document(document)
    assert (policy.max_per_node, policy.max_per_namespace, policy.max_total, policy.grace_period_s) == (1, 2, 3, 4)
    assert len(policy.warnings) == 1 and "CustomPlugin is not run" in policy.warnings[0]


@pytest.mark.parametrize("removed_key", ["plugins", "pluginConfig"])
def test_plugin_runs_only_if_enabled_and_configured(removed_key):
    document = build_descheduler_policy()
    del document["profiles"][0][removed_key]
    assert count_moves(document) == 0
    assert "no pod is moved" in parse_document(document).warnings[-1]


def test_parser_accepts_config_map():
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"policy.yaml": yaml.safe_dump(FULL_POLICY)}}
    assert parse_document(config_map) == parse_document(FULL_POLICY)


def test_flag_or_argument_enables_default_constraints():
    text = yaml.safe_dump(build_descheduler_policy(spread_args={"defaultConstraints": True}))
    assert resolve_descheduler_policy(Settings(rebalance=True)) == REBALANCE_POLICY
    assert not REBALANCE_POLICY.is_constraint_enabled(is_hard=False, is_default=True)
    for opt_in_settings in (Settings(rebalance=True, default_constraints=True), Settings(policy=text)):
        assert resolve_descheduler_policy(opt_in_settings).is_constraint_enabled(is_hard=False, is_default=True)
    assert resolve_descheduler_policy(Settings(default_constraints=True)) is None


@pytest.mark.parametrize(
    "valid_text, invalid_text, expected_message",
    [
        ("minPodAge", "minPodage", "profiles[0].pluginConfig[0].args.minPodage: unknown key; did you mean minPodAge?"),
        ("5m", "5 minutes", "args.minPodAge: '5 minutes' is not a duration"),
        ("ScheduleAnyway", "Soft", "pluginConfig[1].args.constraints[1]: invalid enum value 'Soft'"),
        ("EvictTotal: 3", "EvictTotal: -3", "maxNoOfPodsToEvictTotal: expected `int` >= 0"),
        (f"- {SPREAD_PLUGIN}", f"- {SPREAD_PLUGIN}s", "plugins.balance.enabled[0]: unknown plugin"),
        ("balance:", "deschedule:", "belongs under balance"),
        ("nodeFit", "ignorePvcPods", "podProtections or the older flags"),
        ("- PodsWithPVC", "- DaemonSetPods", "DaemonSetPods cannot be listed under extraEnabled"),
        ("value: 1000", "{value: 1, name: x}", "priorityThreshold: set value or name, not both"),
        ("v1alpha2", "v1alpha1", "convert it to v1alpha2"),
        ("(main,spare)", "(main", "nodeSelector: 'pool in (main' is not a label selector"),
    ],
)
def test_validation_error_names_field_path(valid_text, invalid_text, expected_message):
    with pytest.raises(InvalidInputError) as error:
        parse_policy(yaml.safe_dump(FULL_POLICY).replace(valid_text, invalid_text))
    assert expected_message in str(error.value)


def list_paths(value, path=()):
    """Return the path, as a tuple of keys and indexes, of every value nested in `value`."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [nested_path for key, child in children for nested_path in ((*path, key), *list_paths(child, (*path, key)))]


def get_parent(document, path):
    return document if len(path) == 1 else get_parent(document[path[0]], path[1:])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
YAML_VALUES = st.recursive(
    SCALARS, lambda values: st.lists(values, max_size=2) | st.dictionaries(st.text(max_size=4), values, max_size=2)
)


@settings(max_examples=150)
@given(st.sampled_from(list_paths(FULL_POLICY)), YAML_VALUES)
def test_arbitrary_value_parses_or_raises_input_error(path, value):
    document = copy.deepcopy(FULL_POLICY)
    get_parent(document, path)[path[-1]] = value
    try:
        assert len(parse_document(document).profiles) <= 1
    except InvalidInputError as error:
        assert str(error).startswith("policy")


def test_unknown_key_error_names_key():
    for path in list_paths(FULL_POLICY):
        if isinstance(key := path[-1], str) and "matchLabels" not in path[:-1]:
            document = copy.deepcopy(FULL_POLICY)
            get_parent(document, path)[key + "x"] = get_parent(document, path).pop(key)
            with pytest.raises(InvalidInputError, match=f"{key}x: unknown key"):
                parse_document(document)


@pytest.mark.parametrize("annotated_kind", ["Pod", "Deployment", "Namespace"])
def test_exempt_annotation_applies_from_pod_workload_or_namespace(annotated_kind):
    objects = [Namespace(name="shop"), *build_deployment("a1")]
    view = ClusterView.from_objects(
        replace(kube_object, annotations={EXEMPT: "yes"}) if kube_object.kind == annotated_kind else kube_object
        for kube_object in objects
    )
    assert check_exemption(view, view.list_workload_pods(WEB)[0]).reason.startswith(annotated_kind)
    assert check_exemption(ClusterView.from_objects(objects), objects[-1]) is None
