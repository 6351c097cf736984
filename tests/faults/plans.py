"""The process layout and the faults of each soak mode."""

from dataclasses import dataclass

from tests.faults.catalog import api_server, cluster, embedded, evictor, kafka, records, store, watcher, workers


@dataclass(frozen=True)
class SoakPlan:
    """Each round injects one of `outages` concurrently with `minor_faults_per_round` of `minor_faults`.

    Both are drawn without replacement, then reshuffled. `layout` maps each process name to its services.
    """

    layout: dict
    outages: tuple
    minor_faults: tuple
    minor_faults_per_round: int
    is_small: bool = False


_COMMON_OUTAGES = (
    evictor.kill_between_intent_and_call,
    evictor.kill_between_call_and_record,
    evictor.drop_call_response,
    evictor.freeze_evictor_before_intent,
    api_server.restart_api_server,
    api_server.hang_watches,
    cluster.cap_memory,
    cluster.pause_namespace,
    cluster.pause_workload,
)
# These run without minor faults, which would use offsets from the log that these erase.
EXCLUSIVE_OUTAGES = (kafka.erase_kafka, kafka.erase_kafka_and_kill_recommenders)
_REPLICATED_SERVICES = {
    f"{name}-{number}": name for name in ("watcher", "evictor", "recommender", "admission") for number in (1, 2)
}
ON_KAFKA = SoakPlan(
    _REPLICATED_SERVICES | {"updater": "updater", "topology": "topology", "reporter": "reporter console"},
    outages=(
        *_COMMON_OUTAGES,
        evictor.kill_evictor,
        evictor.kill_and_delay_call,
        evictor.freeze_evictor_before_record,
        evictor.freeze_evictor_during_call,
        watcher.kill_watcher,
        watcher.freeze_watcher,
        evictor.skew_evictor_slightly,
        evictor.skew_evictor_far_ahead,
        watcher.skew_watcher,
        kafka.kill_kafka,
        kafka.stop_kafka,
        kafka.freeze_kafka,
        kafka.delete_topics,
        *EXCLUSIVE_OUTAGES,
        records.duplicate_objects,
        records.inject_malformed_objects,
        api_server.throttle_api,
        api_server.hang_api,
        cluster.pause_cluster,
        cluster.fail_spare_nodes,
    ),
    minor_faults=(
        workers.restart_worker,
        workers.freeze_worker,
        workers.skew_worker,
        workers.freeze_partition_owner,
        kafka.compact_topics,
        kafka.expire_samples,
        kafka.reset_offsets,
        kafka.misconfigure_topic,
        store.disconnect_store,
        store.fill_store,
        store.drop_store_responses,
        store.corrupt_snapshot,
        *(workers.kill_worker, records.duplicate_samples, records.duplicate_actions_and_proposals) * 2,
        *(records.duplicate_recommendations, records.inject_malformed_records, records.inject_invalid_samples) * 2,
        *(records.forge_proposals, api_server.expire_watches, api_server.expire_tokens) * 2,
    ),
    minor_faults_per_round=6,
)
EMBEDDED = SoakPlan(
    {"trimtab": ""},
    outages=(
        *_COMMON_OUTAGES,
        embedded.kill_embedded,
        embedded.kill_embedded,
        embedded.terminate_embedded,
        embedded.skew_embedded,
        *(embedded.terminate_during_eviction, embedded.kill_before_replacement) * 2,
        store.block_directory,
        store.corrupt_snapshot,
    ),
    minor_faults=(api_server.expire_watches, api_server.expire_tokens, api_server.throttle_api),
    minor_faults_per_round=3,
)
