import asyncio
import json
import time

from tests.harness.kafka import generate_topic_prefix
from tests.support import api_builders
from tests.support.cli_runner import run_cli_in_process
from tests.support.console_fixture import (
    build_action,
    build_move,
    build_recommendation,
    build_spread_deployment,
    build_violation,
    build_vpa,
)
from trimtab.api.records import CLUSTER_SCOPE, EffectiveSettings, Heartbeat
from trimtab.api.topics import Partitioner
from trimtab.settings import Settings
from trimtab.stream.kafka.options import KafkaOptions
from trimtab.stream.kafka.topics import prepare_topics
from trimtab.stream.kafka.writer import KafkaWriter


async def publish_records(options, bodies):
    await prepare_topics(options, create=True)
    writer = KafkaWriter(options, Partitioner("default"), on_oversized=None)
    await writer.open()
    await writer.send_records([api_builders.build_record(body, time.time()) for body in bodies])
    await writer.close()


def test_explain_reads_records_and_evictor_settings_from_kafka(kafka):
    prefix = generate_topic_prefix()
    cluster_records = [
        *api_builders.build_nodes(),
        *build_spread_deployment("a1 a1 a2 b1 b1 b2"),
        build_vpa(),
        Heartbeat(CLUSTER_SCOPE),
        Heartbeat(0),
    ]
    decision_records = [
        build_recommendation(vpa_name="web"),
        build_violation(moves=(build_move(),)),
        EffectiveSettings(Settings(min_replicas=10)),
    ]
    refusal = build_action("refused", code="pdb", detail="PDB web allows no disruption now")
    asyncio.run(
        publish_records(
            KafkaOptions(kafka.address, prefix, partition_count=1), [*cluster_records, *decision_records, refusal]
        )
    )

    result = run_cli_in_process(
        "explain", "shop/web", f"--kafka={kafka.address}", f"--topic-prefix={prefix}", "-o", "json"
    )

    report = json.loads(result.stdout)
    assert report["size"]["code"] == "too-few-replicas"
    assert [step["pod"] for step in report["plan"] if not step["blocked"]] == ["web-0"]
    assert report["timeline"][-1]["outcome"] == "PDB web allows no disruption now."
