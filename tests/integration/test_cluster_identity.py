"""Topics and stores belong to one cluster, identified by the UID of its kube-system Namespace."""

import asyncio
import contextlib
import shutil
import time

import pytest

from tests.harness.kafka import generate_topic_prefix
from tests.harness.processes import reserve_port
from tests.harness.product import TrimtabInstance, run_trimtab
from tests.harness.waiting import wait_until_async
from tests.support.api_builders import build_record
from tests.support.fake_processors import SpyProcessor, build_heartbeats, build_service, run_driver
from tests.support.kafka_driver import run_kafka_driver
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.records import AdmissionAck, EffectiveSettings
from trimtab.kube.client import open_kube_client
from trimtab.kube.identity import read_cluster_uid
from trimtab.settings import Settings
from trimtab.store.bucket import StorageBucket
from trimtab.stream.embedded import EmbeddedDriver
from trimtab.stream.identity import ClusterMismatchError, verify_identity
from trimtab.stream.kafka.driver import KafkaDriver, read_to_end
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.kafka.topics import prepare_topics

OTHER_UID = "00000000-0000-0000-0000-00000000beef"


@pytest.fixture(scope="module")
def cluster_uid(module_cluster):
    return module_cluster.run_kubectl("get", "namespace", "kube-system", "-o", "jsonpath={.metadata.uid}").strip()


@pytest.fixture
def options(kafka):
    return KafkaOptions(kafka.address, generate_topic_prefix(), partition_count=1)


async def publish_namespace(options, uid):
    """Write what a watcher that publishes no identity claim leaves on `nodes`."""
    async with run_kafka_driver(options) as driver:
        bodies = [Namespace(name="kube-system", uid=uid), *build_heartbeats(driver)]
        await driver.publish_records(build_record(body, time.time(), epoch=1) for body in bodies)


def run_once(cluster, *arguments, options=None, env=None):
    flags = [f"--kafka={options.hosts}", f"--topic-prefix={options.topic_prefix}"] if options else []
    flags += ["--once", "--listen=127.0.0.1:0", f"--kubeconfig={cluster.kubeconfig}"]
    return run_trimtab("run", *arguments, *flags, env=env, timeout_s=120)


def assert_rejected(result, *uids):
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert all(text in result.stderr for text in ("--cluster", "rebuilt", *uids)), result.stderr


async def test_services_reject_topics_of_another_cluster(module_cluster, cluster_uid, options):
    await publish_namespace(options, OTHER_UID)
    webhook = f"--webhook-url=https://127.0.0.1:{reserve_port()}"
    for arguments in (["watcher"], ["evictor"], ["reporter"], ["admission", webhook]):
        assert_rejected(run_once(module_cluster, *arguments, options=options), cluster_uid, OTHER_UID)
    spy = await read_to_end(options, Settings(), build_service(SpyProcessor))
    assert not spy.get_bodies(AdmissionAck | EffectiveSettings)
    assert [namespace.uid for namespace in spy.view.get_objects(Namespace).values()] == [OTHER_UID]
    assert not module_cluster.audit.list_writes(user="trimtab")


async def test_store_of_another_cluster_is_rejected_by_both_drivers(module_cluster, cluster_uid, options, tmp_path):
    await publish_namespace(options, OTHER_UID)
    with TrimtabInstance(module_cluster, services=["recommender"], kafka=None, webhook=False, store=tmp_path / "store"):
        pass
    assert_rejected(
        run_once(module_cluster, "recommender", f"--store={tmp_path}/store", options=options), cluster_uid, OTHER_UID
    )
    # With no identity, as earlier releases leave it, the store is claimed by the first cluster that opens it.
    shutil.rmtree(tmp_path / "store/default/identity")
    driver = EmbeddedDriver([], Settings(), None)
    assert (
        await verify_identity(driver, None, options, StorageBucket(f"{tmp_path}/store"), claims_topics=False)
        == OTHER_UID
    )
    paths = sorted(tmp_path.rglob("*"))
    assert_rejected(run_once(module_cluster, f"--store={tmp_path}/store"), cluster_uid, OTHER_UID)
    assert sorted(tmp_path.rglob("*")) == paths


async def test_unclaimed_topics_open_and_default_store_inherits_embedded_history(
    module_cluster, cluster_uid, options, tmp_path
):
    env = {"XDG_STATE_HOME": str(tmp_path)}
    assert run_once(module_cluster, "recommender", env=env).returncode == 0
    [embedded_store] = (tmp_path / "trimtab").iterdir()
    await publish_namespace(options, cluster_uid)
    result = run_once(module_cluster, "watcher", "recommender", options=options, env=env)
    assert result.returncode == 0, result.stderr
    assert f"{embedded_store}/default/recommender/0-of-1" in result.stderr


def test_uid_is_read_with_list_or_get_permission(module_cluster):
    async def read_uid(kubeconfig):
        async with open_kube_client(kubeconfig) as kube:
            return await read_cluster_uid(kube)

    uids = {}
    for verb in ("watch", "list", "get"):
        rule_flags = [f"--verb={verb}", "--resource=namespaces", "--resource-name=kube-system"]
        module_cluster.run_kubectl("create", "serviceaccount", verb)
        module_cluster.run_kubectl("create", "clusterrole", verb, *rule_flags)
        flags = [f"--clusterrole={verb}", f"--serviceaccount=default:{verb}"]
        module_cluster.run_kubectl("create", "clusterrolebinding", verb, *flags)
        uids[verb] = asyncio.run(
            read_uid(module_cluster.write_kubeconfig(module_cluster.create_token(verb, "default")))
        )
    assert uids["watch"] is None
    assert uids["list"] == uids["get"] is not None


@pytest.mark.parametrize("claimed_resource", ["topics", "store"])
async def test_one_of_two_concurrent_clusters_is_accepted(options, tmp_path, claimed_resource):
    async def is_accepted(uid, **settings):
        target = (options, None) if claimed_resource == "topics" else (None, StorageBucket(str(tmp_path)))
        driver = EmbeddedDriver([], Settings(**settings), None)
        with contextlib.suppress(ClusterMismatchError):
            return await verify_identity(driver, uid, *target, claims_topics=True) == uid
        return False

    await prepare_topics(options, create=True)
    assert await is_accepted("dry-run-uid", dry_run=True)
    acceptance_flags = await asyncio.gather(*map(is_accepted, "abab"))
    assert acceptance_flags in ([True, False] * 2, [False, True] * 2)
    assert [await is_accepted(uid, dry_run=True) for uid in "ab"] == acceptance_flags[:2]


async def test_driver_stops_when_another_cluster_overwrites_view(options):
    await publish_namespace(options, "own-uid")
    driver = KafkaDriver([build_service(SpyProcessor)], Settings(), options, 1)
    driver.cluster_uid = "own-uid"
    with pytest.raises(ClusterMismatchError, match=OTHER_UID):
        async with run_driver(driver):
            await publish_namespace(options, OTHER_UID)
            await wait_until_async(lambda: driver.supervisor.has_failed, 10)
