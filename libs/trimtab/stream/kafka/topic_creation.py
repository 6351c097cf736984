"""Creates topics with as many replicas, and as many of their optional settings, as the cluster allows."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import structlog
from aiokafka import errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from trimtab.errors import InvalidInputError, UnavailableError

_DEFAULT_REPLICATION_FACTOR = 3
_REQUIRED_SETTING = "cleanup.policy"
_REFUSED_CONFIG_ERRORS = (errors.InvalidConfigurationError, errors.PolicyViolationError, errors.InvalidRequestError)
# No cluster works with fewer brokers than any of these.
_BROKER_COUNT_SETTINGS = ("default.replication.factor", "offsets.topic.replication.factor", "min.insync.replicas")

log = structlog.get_logger()


class TopicSpec(NamedTuple):
    partition_count: int
    config: Mapping[str, str]


class _TooFewBrokersError(UnavailableError):
    """The cluster cannot assign the requested number of replicas."""


async def create_topics(admin: Any, specs: Mapping[str, TopicSpec], replication_factor: int | None) -> None:
    """Create the topics in `specs`, by name. With no `replication_factor`, use 3, or the size of a smaller cluster."""
    try:
        # KRaft also assigns replicas to registered brokers that are down, which its metadata omits.
        await _create_with_accepted_configs(admin, specs, replication_factor or _DEFAULT_REPLICATION_FACTOR)
    except _TooFewBrokersError:
        if replication_factor or (broker_count := await _infer_broker_count(admin)) >= _DEFAULT_REPLICATION_FACTOR:
            raise
        try:
            await _create_with_accepted_configs(admin, specs, 2)
        except _TooFewBrokersError:
            if broker_count > 1:
                raise
            await _create_with_accepted_configs(admin, specs, 1)


async def _infer_broker_count(admin: Any) -> int:
    """Return a lower bound on the cluster's size, including brokers that are down or have not started yet."""
    broker_ids = {broker["node_id"] for broker in (await admin.describe_cluster())["brokers"]}
    if not broker_ids:
        raise errors.NodeNotReadyError("the cluster lists no broker")
    resource = ConfigResource(ConfigResourceType.BROKER, str(min(broker_ids)), dict.fromkeys(_BROKER_COUNT_SETTINGS))
    configured_counts = []
    with suppress(errors.IncompatibleBrokerVersion):
        # Without DescribeConfigs on the cluster, the response has an error code and no entries.
        configured_counts = [
            int(value)
            for response in await admin.describe_configs([resource])
            for *_, entries in response.resources
            for name, value, *_ in entries
            if name in _BROKER_COUNT_SETTINGS and value
        ]
    for topic in await admin.describe_topics():
        broker_ids.update(*(partition["replicas"] for partition in topic["partitions"]))
    return max([len(broker_ids), *configured_counts])


async def _create_with_accepted_configs(admin: Any, specs: Mapping[str, TopicSpec], replication_factor: int) -> None:
    """Retry each refused topic with fewer settings, since providers name the refused setting in no common format."""
    config_iterators = {name: _iter_config_subsets(spec.config) for name, spec in specs.items()}
    configs = {name: next(iterator) for name, iterator in config_iterators.items()}
    first_causes: dict[str, str] = {}
    while configs:
        new_topics = [
            NewTopic(name, specs[name].partition_count, replication_factor, topic_configs=config)
            for name, config in configs.items()
        ]
        attempted_configs, configs = configs, {}
        for name, code, *message in (await admin.create_topics(new_topics)).topic_errors:
            error_class = errors.for_code(code)
            cause = next(iter(message), None) or error_class.__name__
            if error_class in _REFUSED_CONFIG_ERRORS and (config := next(config_iterators[name], None)):
                configs[name] = config
                first_causes.setdefault(name, cause)
            elif error_class is errors.InvalidReplicationFactorError:
                raise _TooFewBrokersError(
                    f"cannot create the Kafka topic {name} with {replication_factor} replicas; "
                    f"start the missing brokers, or lower --replication-factor: {cause}"
                )
            elif error_class not in (errors.NoError, errors.TopicAlreadyExistsError):
                raise InvalidInputError(f"cannot create the Kafka topic {name}: {cause}")
            elif error_class is errors.NoError and name in first_causes:
                log.warning(
                    "topic created without the optional settings that the broker refused",
                    topic=name,
                    settings=sorted(specs[name].config.keys() - attempted_configs[name].keys()),
                    cause=first_causes[name],
                )


def _iter_config_subsets(config: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yield each subset of `config` that includes `_REQUIRED_SETTING`, largest first."""
    optional_names = [name for name in config if name != _REQUIRED_SETTING]
    for size in range(len(optional_names), -1, -1):
        for names in itertools.combinations(optional_names, size):
            yield {name: config[name] for name in (_REQUIRED_SETTING, *names)}
