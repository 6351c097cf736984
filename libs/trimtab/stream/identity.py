"""Refuses to combine a cluster, topics and a store unless they have the same kube-system UID."""

from functools import partial
from typing import TYPE_CHECKING

from trimtab.errors import InvalidInputError
from trimtab.stream.driver import Driver
from trimtab.stream.kafka.options import KafkaOptions

if TYPE_CHECKING:
    from trimtab.store.bucket import StorageBucket


class ClusterMismatchError(InvalidInputError):
    """The topics or the store belong to another cluster."""


def check_topics_uid(options: KafkaOptions, cluster: str, topics_uid: str | None, cluster_uid: str | None) -> None:
    remedy = f"use a new --topic-prefix, and delete {cluster}/*identity from the store to keep the usage history"
    _check_uid(f"the Kafka topics {options.topic_prefix}*", cluster, topics_uid, cluster_uid, remedy)


async def verify_identity(
    driver: Driver,
    cluster_uid: str | None,
    options: KafkaOptions | None,
    bucket: "StorageBucket | None",
    *,
    claims_topics: bool,
) -> str | None:
    """Claim the topics and `bucket` if unclaimed, and return the UID that they share with the cluster.

    `cluster_uid` is `None` if the process cannot read it. Raise `ClusterMismatchError` if two UIDs differ.
    """
    settings = driver.settings
    # Checked before the topics are claimed, so that a rejected process has written nothing.
    if bucket and cluster_uid:
        await _verify_store(driver, bucket, cluster_uid, claims_store=False)
    if options and (cluster_uid or bucket):
        from trimtab.stream.kafka.identity import resolve_topics_uid  # embedded mode does not load aiokafka

        resolve_uid = partial(resolve_topics_uid, options, settings, cluster_uid if claims_topics else None)
        topics_uid = await driver.supervisor.retry_until_available(
            "read the cluster's identity from Kafka", resolve_uid
        )
        check_topics_uid(options, settings.cluster, topics_uid, cluster_uid)
        cluster_uid = cluster_uid or topics_uid
    if bucket and cluster_uid:
        await _verify_store(driver, bucket, cluster_uid, claims_store=True)
    return cluster_uid


async def _verify_store(driver: Driver, bucket: "StorageBucket", cluster_uid: str, *, claims_store: bool) -> None:
    from trimtab.store.identity import claim_store, read_store_uid  # on Kafka, only the recommender loads obstore

    cluster, dry_run = driver.settings.cluster, driver.settings.dry_run

    async def resolve_store_uid() -> str | None:
        if claims_store:
            return await claim_store(bucket, cluster, cluster_uid, dry_run=dry_run)
        return await read_store_uid(bucket, cluster, dry_run=dry_run)

    store_uid = await driver.supervisor.retry_until_available(
        "read the cluster's identity from the store", resolve_store_uid
    )
    remedy = f"delete {bucket.location}/{cluster}/*identity, which keeps the usage history"
    _check_uid(f"the store {bucket.location}", cluster, store_uid, cluster_uid, remedy)


def _check_uid(location: str, cluster: str, owner_uid: str | None, cluster_uid: str | None, remedy: str) -> None:
    if owner_uid and cluster_uid and owner_uid != cluster_uid:
        raise ClusterMismatchError(
            f"in {location}, --cluster {cluster} belongs to the cluster with kube-system UID {owner_uid}, but this "
            f"cluster has UID {cluster_uid}: give each cluster its own --cluster. If the cluster was rebuilt, {remedy}"
        )
