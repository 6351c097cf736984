"""Topic creation on clusters that the real test broker cannot represent: ZooKeeper mode and managed services."""

from types import SimpleNamespace

import pytest
from aiokafka import errors
from structlog.testing import capture_logs

from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.stream.kafka.topic_creation import TopicSpec, create_topics

CONFIG = {"cleanup.policy": "compact", "segment.ms": "1", "segment.bytes": "2", "max.message.bytes": "3"}
SPECS = {"objects": TopicSpec(1, CONFIG), "metrics": TopicSpec(1, {"cleanup.policy": "delete"})}


class FakeAdminClient:
    """Assigns replicas only to live brokers, and names no setting in its errors."""

    def __init__(self, live_count=3, replica_ids=(), broker_config=None, refused_settings=(), error_class=None):
        self.live_count, self.replica_ids, self.broker_config = live_count, replica_ids, broker_config or {}
        self.refused_settings, self.error_class = refused_settings, error_class
        self.topics = {}

    async def describe_cluster(self):
        return {"brokers": [{"node_id": node_id} for node_id in range(self.live_count)]}

    async def describe_topics(self):
        return [{"partitions": [{"replicas": [node_id]} for node_id in self.replica_ids]}]

    async def describe_configs(self, resources):
        return [SimpleNamespace(resources=[(0, None, 4, "0", list(self.broker_config.items()))])]

    async def create_topics(self, topics):
        return SimpleNamespace(topic_errors=[(topic.name, self._create_topic(topic).errno, "no") for topic in topics])

    def _create_topic(self, topic):
        if topic.replication_factor > self.live_count:
            return errors.InvalidReplicationFactorError
        if topic.topic_configs.keys() & self.refused_settings:
            return self.error_class
        self.topics[topic.name] = topic
        return errors.NoError


@pytest.mark.parametrize(
    ("live_count", "requested", "expected"), [(1, None, 1), (2, None, 2), (5, None, 3), (5, 4, 4), (3, 1, 1)]
)
async def test_replication_factor_follows_flag_or_cluster_size(live_count, requested, expected):
    await create_topics(admin := FakeAdminClient(live_count), SPECS, requested)
    assert [topic.replication_factor for topic in admin.topics.values()] == [expected, expected]


@pytest.mark.parametrize(
    ("cluster", "requested"),
    [
        ({"live_count": 2, "replica_ids": [2]}, None),
        ({"live_count": 1, "replica_ids": [0, 1]}, None),
        ({"live_count": 1, "broker_config": {"offsets.topic.replication.factor": "3"}}, None),
        ({"live_count": 1, "broker_config": {"min.insync.replicas": "2"}}, None),
        ({"live_count": 2}, 3),
    ],
)
async def test_no_topic_is_created_while_brokers_are_missing(cluster, requested):
    with pytest.raises(UnavailableError, match="start the missing brokers, or lower --replication-factor"):
        await create_topics(admin := FakeAdminClient(**cluster), SPECS, requested)
    assert not admin.topics


@pytest.mark.parametrize("error_class", [errors.PolicyViolationError, errors.InvalidConfigurationError])
@pytest.mark.parametrize("refused_settings", [{"segment.bytes"}, CONFIG.keys() - {"cleanup.policy"}])
async def test_only_refused_settings_are_omitted(error_class, refused_settings):
    admin = FakeAdminClient(refused_settings=refused_settings, error_class=error_class)
    with capture_logs() as logs:
        await create_topics(admin, SPECS, None)
    assert admin.topics["objects"].topic_configs == {name: CONFIG[name] for name in CONFIG.keys() - refused_settings}
    assert [(entry["topic"], entry["settings"]) for entry in logs] == [("objects", sorted(refused_settings))]


async def test_cleanup_policy_is_never_omitted():
    admin = FakeAdminClient(refused_settings={"cleanup.policy"}, error_class=errors.PolicyViolationError)
    with pytest.raises(InvalidInputError, match="cannot create the Kafka topic"):
        await create_topics(admin, SPECS, None)
    assert not admin.topics
