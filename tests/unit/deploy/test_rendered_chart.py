"""The manifests that `helm template` renders for each layout."""

from pathlib import Path

import pytest

from deploy.generate import GENERATED_FILES, ROOT
from tests.harness.chart import get_pod_spec, render_chart
from tests.harness.product import SERVICES
from trimtab.kube.kinds import API_RESOURCES
from trimtab_cli.main import build_cli

KAFKA_VALUES = {"kafka": {"brokers": "kafka:9092"}, "store": {"url": "s3://state"}}
WRITE_VERBS = {"create", "update", "patch", "delete", "deletecollection"}


def build_oauth_values(**kafka_values):
    return KAFKA_VALUES | {"kafka": KAFKA_VALUES["kafka"] | {"saslMechanism": "OAUTHBEARER"} | kafka_values}


def index_by_name(manifests, kind):
    return {manifest["metadata"]["name"]: manifest for manifest in manifests if manifest["kind"] == kind}


def collect_permissions(manifests, kind, name=None):
    roles = [role for role_name, role in index_by_name(manifests, kind).items() if name in (None, role_name)]
    return {
        (group, resource, verb)
        for role in roles
        for rule in role["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def get_arguments(workload):
    return get_pod_spec(workload)["containers"][0]["args"]


@pytest.mark.parametrize("path", GENERATED_FILES)
def test_generated_files_are_current(path):
    assert (ROOT / path).read_text() == GENERATED_FILES[path](), f"{path} is out of date: run `make generate`"


def test_webhook_drains_within_grace_period_and_routes_only_to_ready_pods():
    manifests = render_chart()
    (deployment,) = index_by_name(manifests, "Deployment").values()
    assert "--drain-timeout=120s" in get_arguments(deployment)
    assert get_pod_spec(deployment)["terminationGracePeriodSeconds"] == 150
    assert "publishNotReadyAddresses" not in index_by_name(manifests, "Service")["trimtab-webhook"]["spec"]


def test_default_is_single_pod_with_volume_and_no_rebalancing():
    manifests = render_chart()
    (deployment,) = index_by_name(manifests, "Deployment").values()
    assert (deployment["spec"]["replicas"], deployment["spec"]["strategy"]["type"]) == (1, "Recreate")
    assert list(index_by_name(manifests, "PersistentVolumeClaim")) == ["trimtab"]
    assert not [argument for argument in get_arguments(deployment) if argument.startswith(("--rebalance", "--policy"))]
    assert all(
        service["spec"].get("type", "ClusterIP") == "ClusterIP"
        for service in index_by_name(manifests, "Service").values()
    )


def test_kafka_layout_grants_minimal_tokens_and_permissions():
    manifests = render_chart(**KAFKA_VALUES)
    deployments_with_token = {
        name
        for name, workload in index_by_name(manifests, "Deployment").items()
        if get_pod_spec(workload)["automountServiceAccountToken"]
    }
    assert deployments_with_token == {f"trimtab-{name}" for name in ("watcher", "evictor", "admission", "reporter")}
    assert deployments_with_token == set(index_by_name(manifests, "ClusterRole"))
    permissions = collect_permissions(manifests, "ClusterRole")
    assert {(resource, verb) for _, resource, verb in permissions if verb in WRITE_VERBS} == {
        ("pods/eviction", "create"),
        ("pods/resize", "patch"),
        ("verticalpodautoscalers/status", "patch"),
        ("events", "create"),
        ("mutatingwebhookconfigurations", "update"),
    }
    assert not [
        permission for permission in permissions | collect_permissions(manifests, "Role") if "*" in "".join(permission)
    ]
    assert not [permission for permission in permissions if permission[1] in ("secrets", "configmaps")]


def test_watcher_can_read_exactly_watched_kinds():
    permissions = collect_permissions(
        render_chart(**KAFKA_VALUES, workloadKinds=["rollouts.argoproj.io"]), "ClusterRole", "trimtab-watcher"
    )
    watched_kinds = [(kind.group, kind.plural) for kind in API_RESOURCES.values()] + [("argoproj.io", "rollouts")]
    assert permissions == {(*kind, verb) for kind in watched_kinds for verb in ("list", "watch")} | {
        ("metrics.k8s.io", "pods", "list"),
        ("argoproj.io", "rollouts/scale", "get"),
    }


def get_memory_requests(manifests):
    containers = {
        name: get_pod_spec(workload)["containers"][0]
        for name, workload in index_by_name(manifests, "Deployment").items()
    }
    return {name: container["resources"]["requests"]["memory"] for name, container in containers.items()}


def test_memory_requests_scale_with_cluster_pods_unless_set():
    assert get_memory_requests(render_chart()) == {"trimtab": "372Mi"}
    assert get_memory_requests(render_chart(clusterPods=150_000)) == {"trimtab": "1542Mi"}
    service_overrides = {"console": {"resources": {"requests": {"memory": "1Gi"}}}}
    memory_requests = get_memory_requests(render_chart(**KAFKA_VALUES, clusterPods=10_000, services=service_overrides))
    assert [memory_requests[f"trimtab-{name}"] for name in ("evictor", "recommender", "console")] == [
        "212Mi",
        "232Mi",
        "1Gi",
    ]


@pytest.mark.parametrize(
    ("values", "expected_limit"),
    [
        ({}, "3084Mi"),
        ({"clusterPods": 300_000}, "5784Mi"),
        ({"pod": {"resources": {"requests": {"memory": "2.5Gi"}}}}, "5120Mi"),
        ({"pod": {"resources": {"requests": {"memory": 4 * 2**30}}}}, "8192Mi"),
    ],
)
def test_memory_limit_is_always_set(values, expected_limit):
    (container,) = get_pod_spec(index_by_name(render_chart(**values), "Deployment")["trimtab"])["containers"]
    assert container["resources"]["limits"] == {"memory": expected_limit}


def test_services_are_configured_independently():
    services = {"topology": {"replicas": 5, "resources": {"limits": {"memory": "1Gi"}}}, "console": {"enabled": False}}
    manifests = render_chart(**KAFKA_VALUES, services=services | {"updater": {"replicas": 0}})
    deployments = index_by_name(manifests, "Deployment")
    replicas = {name.removeprefix("trimtab-"): workload["spec"]["replicas"] for name, workload in deployments.items()}
    assert replicas == dict.fromkeys(set(SERVICES) - {"console"}, 2) | {"updater": 0, "topology": 5}
    assert get_pod_spec(deployments["trimtab-topology"])["containers"][0]["resources"] == {"limits": {"memory": "1Gi"}}
    assert set(index_by_name(manifests, "PodDisruptionBudget")) == set(deployments) - {"trimtab-updater"}
    assert set(index_by_name(manifests, "NetworkPolicy")) == set(deployments)


@pytest.mark.parametrize("layout", [{}, KAFKA_VALUES])
def test_dry_run_has_no_write_permission_or_webhook(layout):
    manifests = render_chart(**layout, dryRun=True, rebalance=True, deletionCost=True, requestNodes=True)
    assert not [
        permission
        for permission in collect_permissions(manifests, "ClusterRole") | collect_permissions(manifests, "Role")
        if permission[2] in WRITE_VERBS
    ]
    assert not index_by_name(manifests, "MutatingWebhookConfiguration")
    deployments_with_token = [
        workload
        for workload in index_by_name(manifests, "Deployment").values()
        if get_pod_spec(workload)["automountServiceAccountToken"]
    ]
    assert {workload["spec"]["replicas"] for workload in deployments_with_token} == {1}


def test_admission_with_cert_manager_reads_only_cluster_identity():
    manifests = render_chart(**KAFKA_VALUES, webhook={"certManager": {"enabled": True}})
    assert not collect_permissions(manifests, "Role", "trimtab-admission")
    assert index_by_name(manifests, "ClusterRole")["trimtab-admission"]["rules"] == [
        {"apiGroups": [""], "resources": ["namespaces"], "resourceNames": ["kube-system"], "verbs": ["list"]}
    ]
    ((name, certificate),) = index_by_name(manifests, "Certificate").items()
    webhook = index_by_name(manifests, "MutatingWebhookConfiguration")["trimtab"]
    assert webhook["metadata"]["annotations"] == {"cert-manager.io/inject-ca-from": f"trimtab/{name}"}
    volumes = get_pod_spec(index_by_name(manifests, "Deployment")["trimtab-admission"])["volumes"]
    assert {"name": "webhook", "secret": {"secretName": certificate["spec"]["secretName"]}} in volumes


def parse_run_flags(workload):
    """Return the parameter values that `trimtab run` gets from the arguments of `workload`."""
    return build_cli().commands["run"].make_context("run", get_arguments(workload)[1:]).params


@pytest.mark.parametrize(
    ("kafka_values", "expected_flags"),
    [
        ({"awsRegion": "eu-west-1"}, {"kafka_aws_region": "eu-west-1", "kafka_password_file": None}),
        (
            {"tokenFile": "/token", "compression": "gzip"},
            {"kafka_token_file": Path("/token"), "kafka_compression": "gzip"},
        ),
        (
            {"tokenUrl": "https://idp/token", "tokenScope": "a b", "saslSecret": "c", "saslExtensions": {"pool": "d"}},
            {
                "kafka_token_url": "https://idp/token",
                "kafka_token_scope": "a b",
                "kafka_password_file": Path("/etc/trimtab/kafka-sasl/password"),
                "kafka_sasl_extension": ["pool=d"],
            },
        ),
    ],
)
def test_oauth_and_compression_values_reach_every_service(kafka_values, expected_flags):
    manifests = render_chart(**build_oauth_values(**kafka_values))
    deployments = index_by_name(manifests, "Deployment").values()
    assert len(deployments) == len(SERVICES)
    for deployment in deployments:
        flags = parse_run_flags(deployment)
        assert {name: flags[name] for name in expected_flags} == expected_flags


def test_list_setting_repeats_flag():
    headers = ["X-Scope-OrgID=a|b", "X-Team: c, d"]
    deployment = index_by_name(render_chart(settings={"prometheus-header": headers}), "Deployment")["trimtab"]
    assert list(parse_run_flags(deployment)["prometheus_header"]) == headers


def test_settings_enable_sigv4():
    settings = {"prometheus": "http://127.0.0.1:9090", "prometheus-aws-region": "eu-west-1"}
    deployment = index_by_name(render_chart(settings=settings), "Deployment")["trimtab"]
    assert parse_run_flags(deployment)["prometheus_aws_region"] == "eu-west-1"


def test_extra_volumes_apply_to_every_pod_unless_service_overrides_them():
    shared_values, own_values = (
        {
            "extraVolumes": [{"name": name, "secret": {"secretName": name}}],
            "extraVolumeMounts": [{"name": name, "mountPath": f"/etc/{name}", "readOnly": True}],
        }
        for name in ("shared", "own")
    )
    manifests = render_chart(**KAFKA_VALUES, pod=shared_values, services={"recommender": own_values})
    for name, expected in {"trimtab-evictor": shared_values, "trimtab-recommender": own_values}.items():
        spec = get_pod_spec(index_by_name(manifests, "Deployment")[name])
        assert spec["volumes"][1:] == expected["extraVolumes"]
        assert spec["containers"][0]["volumeMounts"][1:] == expected["extraVolumeMounts"]


def test_chart_passes_only_known_flags():
    kafka = {"tls": False, "caSecret": "a", "certificateSecret": "b", "saslMechanism": "PLAIN", "saslSecret": "c"}
    optional_values = {
        "deletionCost": True,
        "surge": True,
        "requestNodes": True,
        "workloadKinds": ["rollouts.argoproj.io"],
        "policy": "kind: DeschedulerPolicy",
    }
    manifests = [
        *render_chart(**KAFKA_VALUES | {"kafka": KAFKA_VALUES["kafka"] | kafka}, **optional_values),
        *render_chart(webhook={"certManager": {"enabled": True}}),
        *render_chart(kind="CronJob", rebalance=True, dryRun=True),
    ]
    workloads = [manifest for manifest in manifests if manifest["kind"] in ("Deployment", "CronJob")]
    passed_flags = {
        argument.partition("=")[0]
        for workload in workloads
        for argument in get_arguments(workload)
        if argument.startswith("--")
    }
    known_flags = {
        flag for option in build_cli().commands["run"].params for flag in option.opts + option.secondary_opts
    }
    assert len(passed_flags) > 20
    assert passed_flags <= known_flags


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"rebalanse": True}, "rebalanse"),
        ({"services": {"evicter": {"replicas": 1}}}, "evicter"),
        ({"workloadKinds": ["*"]}, "workloadKinds"),
        ({"schedulers": {"packer": "Fullest"}}, "schedulers"),
        ({"kafka": {"brokers": "kafka:9092"}}, "needs store.url"),
        (build_oauth_values(), "exactly one of"),
        (build_oauth_values(tokenUrl="https://idp/token"), "both kafka.tokenUrl and kafka.saslSecret"),
        ({"kafka": {"awsRegion": "eu-west-1"}}, "need kafka.saslMechanism=OAUTHBEARER"),
        ({"pod": {"extraVolumes": [{"name": "tmp", "emptyDir": {}}]}}, "already has a volume named tmp"),
        ({"pod": {"extraVolumeMounts": [{"name": "ca", "mountPath": "/ca"}]}}, "no volume named ca"),
        ({"kind": "Job"}, "only rebalances"),
        ({"rebalance": True, "policy": {"kind": "DeschedulerPolicy"}}, "not both"),
        ({"settings": {"surge": True}}, "settings.surge"),
        ({"surge": True, "endSurges": True}, "for turning surge off"),
        ({"settings": {"dry-run": True}}, "settings.dry-run"),
        ({"kafka": {"brokers": "kafka:9092", "saslMechanism": "PLAIN"}, "store": {"url": "s3://a"}}, "saslSecret"),
    ],
)
def test_invalid_values_fail_with_cause(values, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        render_chart(**values)


def test_every_service_receives_declared_schedulers():
    manifests = render_chart(schedulers={"example.com/packer": "MostAllocated"}, **KAFKA_VALUES)
    arguments = [get_arguments(deployment) for deployment in index_by_name(manifests, "Deployment").values()]
    assert ["--scheduler=example.com/packer=MostAllocated" in flags for flags in arguments] == [True] * len(SERVICES)


@pytest.mark.parametrize(
    ("values", "expected_accounts", "expected_hook"),
    [
        ({"surge": True, "kind": "CronJob", "rebalance": True}, {"trimtab", "trimtab-end-surges"}, "post-delete"),
        (KAFKA_VALUES | {"requestNodes": True}, {"trimtab-evictor", "trimtab-end-surges"}, "post-delete"),
        ({"endSurges": True}, {"trimtab-end-surges"}, "post-install,post-upgrade"),
    ],
)
def test_every_account_that_patches_pods_has_a_policy(values, expected_accounts, expected_hook):
    manifests = render_chart(**values, networkPolicy={"egress": [{"ports": [{"port": 443}]}]})
    patching_accounts = {
        name
        for name in index_by_name(manifests, "ClusterRole")
        if ("", "pods", "patch") in collect_permissions(manifests, "ClusterRole", name)
    }
    assert patching_accounts == set(index_by_name(manifests, "ValidatingAdmissionPolicyBinding")) == expected_accounts
    hook_objects = [manifest for manifest in manifests if manifest["metadata"]["name"] == "trimtab-end-surges"]
    assert {"Job", "NetworkPolicy"} <= {manifest["kind"] for manifest in hook_objects}
    assert {manifest["metadata"]["annotations"]["helm.sh/hook"] for manifest in hook_objects} == {expected_hook}
