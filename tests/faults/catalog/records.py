"""Duplicate, malformed and forged records on Trimtab's topics."""

import time

import orjson

from tests.faults.supervisor import TIMEOUT_S
from tests.faults.topic_client import PARTITION_COUNT
from tests.harness.waiting import wait_until


def _duplicate_messages(run, rng, topic, recent_count):
    """Inject copies of up to 20 of the last `recent_count` messages of `topic`, out of order."""
    partition = rng.randrange(PARTITION_COUNT)
    recent_messages = run.topics.read_messages(topic, partition, -recent_count)
    copies = rng.sample(recent_messages, min(len(recent_messages), 20))
    run.topics.inject_messages(topic, partition, [(message.key, message.value, message.headers) for message in copies])


def duplicate_samples(run, rng):
    _duplicate_messages(run, rng, "metrics", 1000)


def duplicate_actions_and_proposals(run, rng):
    for topic in ("actions", "proposals"):
        _duplicate_messages(run, rng, topic, 1000)


def duplicate_recommendations(run, rng):
    _duplicate_messages(run, rng, "recommendations", 30)


def duplicate_objects(run, rng):
    _duplicate_messages(run, rng, "objects", 200)


def _encode_record(body, version=1):
    return orjson.dumps({"version": version, "cluster": "default", "time_s": time.time(), "body": body})


def _build_malformed_messages(rng):
    valid_record = _encode_record({"type": "Ack", "replica": "nobody"})
    values = [
        valid_record[: rng.randrange(1, len(valid_record))],
        valid_record + b" " * 2**22,
        _encode_record({}, 99),
        rng.randbytes(64),
    ]
    return [(b"default|unreadable", value, []) for value in values]


def inject_malformed_records(run, rng):
    """Inject a truncated record, an oversized one, one of an unknown version, and random bytes."""
    topic = rng.choice(["metrics", "recommendations", "violations", "proposals", "actions", "acks"])
    run.topics.inject_messages(topic, 0, _build_malformed_messages(rng))


def inject_malformed_objects(run, rng):
    run.topics.inject_messages(rng.choice(["objects", "nodes"]), 0, _build_malformed_messages(rng))


def inject_invalid_samples(run, rng):
    """Inject samples that are NaN, negative, a day in the future, and dated 1970."""
    partition = rng.randrange(PARTITION_COUNT)
    message = wait_until(lambda: run.topics.read_samples(partition), TIMEOUT_S, interval_s=1)[-1]
    usage, next_minute_s = orjson.loads(message.value)["body"], time.time() + 60
    row_count, values = len(usage["pods"]), []
    for time_s, amount in ((next_minute_s, "NaN"), (next_minute_s, -5), (next_minute_s + 86400, 9e9), (0, 9e9)):
        columns = {
            "times_s": [time_s] * row_count,
            "cpu_millicores": [amount] * row_count,
            "memory_bytes": [amount] * row_count,
        }
        values.append(_encode_record(usage | columns).replace(b'"NaN"', b"NaN"))
    run.topics.inject_messages("metrics", partition, [(message.key, value, []) for value in values])


def forge_proposals(run, rng):
    """Inject proposals for protected pods and for pods that need no action."""
    messages = []
    for workload in ("exempt", "vault", "local", "steady-shop"):
        pod = rng.choice(run.checker.list_active_pods(workload))["metadata"]
        for purpose in ("move", "resize", "deletion-cost"):
            proposal = {"type": "Proposal", "workload": [pod["namespace"], "Deployment", workload], "purpose": purpose}
            proposal |= {
                "pod": pod["name"],
                "pod_uid": pod["uid"],
                "reason": "forged",
                "expires_s": 4e9,
                "urgent": True,
            }
            messages.append((b"default|forged", _encode_record(proposal | {"deletion_cost": -1}), []))
    for partition in range(PARTITION_COUNT):
        run.topics.inject_messages("proposals", partition, messages)
