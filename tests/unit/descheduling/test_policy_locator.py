"""Policies inside the files of deployment tools, and keys of older descheduler releases."""

import pytest
import yaml

from tests.harness.objects import build_descheduler_policy
from trimtab.descheduling.policy import DEFAULT_PROTECTIONS, SPREAD_PLUGIN, PodProtection
from trimtab.descheduling.policy_file import parse_policy
from trimtab.errors import InvalidInputError

POLICY = build_descheduler_policy(spread_args={"namespaces": {"exclude": ["ops"]}}, maxNoOfPodsToEvictPerNode=2)
POLICY_BODY = {key: value for key, value in POLICY.items() if key not in ("apiVersion", "kind")}
VALUES = {"kind": "CronJob", "nodeSelector": {"pool": "ops"}, "deschedulerPolicy": POLICY_BODY}
LIMIT_VALUES = {"deschedulerPolicy": {"maxNoOfPodsToEvictTotal": 1}}
VALUES_FROM = [{"kind": "ConfigMap", "name": "values", "valuesKey": "deschedulerPolicy.yaml"}]


def parse_documents(*documents):
    return parse_policy(yaml.safe_dump_all(documents))


def build_helm_release(**spec):
    return {"apiVersion": "helm.toolkit.fluxcd.io/v2", "kind": "HelmRelease", "spec": spec}


def build_application(**helm):
    """Return an Application as the API server prints it, with copies of its source."""
    source = {"chart": "descheduler", "helm": helm}
    return {
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Application",
        "metadata": {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": yaml.safe_dump(source)}},
        "spec": {"source": source},
        "status": {"history": [{"source": {"helm": {"valuesObject": LIMIT_VALUES}}}]},
    }


def build_config_map(content):
    return {"apiVersion": "v1", "kind": "ConfigMap", "data": {"deschedulerPolicy.yaml": yaml.safe_dump(content)}}


LAYOUTS = {
    "values": [VALUES],
    "values with version": [VALUES | {"deschedulerPolicyAPIVersion": "descheduler/v1alpha2"}],
    "helm get values": [{"USER-SUPPLIED VALUES": None} | VALUES],
    "umbrella chart": [{"descheduler": VALUES, "other": {"kind": "Deployment"}}],
    "flux": [{"kind": "HelmRepository"}, build_helm_release(values=VALUES), build_helm_release(values={"a": 1})],
    "flux with config map": [build_helm_release(valuesFrom=VALUES_FROM), build_config_map(VALUES)],
    "argo object": [build_application(valuesObject=VALUES)],
    "argo string": [build_application(values=yaml.safe_dump(VALUES), parameters=[{"name": "image.tag"}])],
    "argo sources": [{"spec": {"sources": [{"ref": "values"}, {"helm": {"valuesObject": VALUES}}]}}],
    "k3s": [{"kind": "HelmChart", "spec": {"valuesContent": yaml.safe_dump(VALUES)}}],
    "kustomize": [{"helmCharts": [{"name": "descheduler", "valuesInline": VALUES}]}],
    "list of config maps": [{"kind": "List", "items": [build_config_map(POLICY), build_config_map({"a": 1})]}],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nested_policy_equals_plain_policy(layout):
    assert parse_documents(*LAYOUTS[layout]) == parse_documents(POLICY)


def test_values_without_profiles_use_chart_default():
    policy = parse_documents(LIMIT_VALUES)
    (profile,) = policy.select_plugin(SPREAD_PLUGIN).profiles
    assert len(policy.list_plugins()) == 7
    assert (policy.max_total, profile.includes_hard, profile.includes_soft) == (1, True, False)
    assert profile.protections == DEFAULT_PROTECTIONS - {PodProtection.LOCAL_STORAGE} | {PodProtection.PVC}
    assert "the chart's default applies" in policy.warnings[0]


@pytest.mark.parametrize("profiles", [None, []])
def test_values_can_remove_default_profile(profiles):
    assert parse_documents({"deschedulerPolicy": {"profiles": profiles}}).profiles == ()


@pytest.mark.parametrize(
    ("document", "expected_warning"),
    [
        (build_helm_release(values=VALUES, valuesFrom=VALUES_FROM), "the values in valuesFrom are not read"),
        (build_application(valuesObject=VALUES, valueFiles=["a.yaml"]), "the values in valueFiles are not read"),
        (VALUES | {"cmdOptions": {"dry-run": None}}, "cmdOptions.dry-run applies only to the descheduler"),
        (VALUES | {"suspend": True}, "suspend applies only to the descheduler"),
        (POLICY | {"evictLocalStoragePods": True, "tracing": {}}, "evictLocalStoragePods has no effect in v1alpha2"),
        (POLICY | {"strategies": {"RemoveDuplicates": {"enabled": False}}}, "strategies has no effect in v1alpha2"),
    ],
)
def test_setting_without_effect_is_reported(document, expected_warning):
    policy = parse_documents(document)
    assert policy.profiles == parse_documents(POLICY).profiles
    assert len(policy.warnings) == 1 and expected_warning in policy.warnings[0]


@pytest.mark.parametrize(
    ("documents", "expected_message"),
    [
        ([{"kind": "Deployment"}], "or the chart's values with deschedulerPolicy"),
        ([{"deschedulerPolicy": {}}], "deschedulerPolicy: expected the policy's keys"),
        ([VALUES, build_helm_release(values=LIMIT_VALUES)], "found 2 (in a whole document, spec.values)"),
        ([build_helm_release(values=LIMIT_VALUES, valuesFrom=VALUES_FROM)], "its profiles may be in valuesFrom"),
        (
            [build_application(valuesObject=VALUES, parameters=[{"name": "deschedulerPolicy.nodeSelector"}])],
            "spec.source.helm.parameters[0].name: this overrides",
        ),
        ([{"set": {"deschedulerPolicy.nodeSelector": "a=b"}, "values": VALUES}], "set: this overrides"),
        ([{"deschedulerPolicy": POLICY_BODY | {"nodeSelector": "a=${POOL}"}}], "a template or a variable"),
        ([{"deschedulerPolicy": POLICY_BODY | {"nodeSelector": "{{ .Values.a }}"}}], "a template or a variable"),
        ([{"deschedulerPolicy": {"strategies": {"RemoveDuplicates": {}}}}], "convert it to v1alpha2"),
        ([VALUES | {"deschedulerPolicyAPIVersion": "descheduler/v1alpha1"}], "convert it to v1alpha2"),
        (
            [build_helm_release(values={"deschedulerPolicy": {"profiles": [{"plugin": {}}]}})],
            "spec.values.deschedulerPolicy.profiles[0].plugin: unknown key",
        ),
        (
            [build_descheduler_policy(spread_args={"includeSoftConstraints": True, "constraints": ["DoNotSchedule"]})],
            "includeSoftConstraints contradicts constraints",
        ),
    ],
)
def test_ambiguous_or_invalid_file_is_rejected(documents, expected_message):
    with pytest.raises(InvalidInputError) as error:
        parse_documents(*documents)
    assert expected_message in str(error.value)


@pytest.mark.parametrize("includes_soft", [True, False])
def test_keys_of_release_0_27_keep_their_meaning(includes_soft):
    document = build_descheduler_policy(spread_args={"includeSoftConstraints": includes_soft, "constraints": None})
    document["profiles"][0]["plugins"]["evict"] = {"enabled": ["DefaultEvictor"]}
    (profile,) = parse_documents(document).profiles
    assert (profile.includes_hard, profile.includes_soft, profile.includes_default) == (True, includes_soft, False)
