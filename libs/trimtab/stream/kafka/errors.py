"""Translates aiokafka's exceptions into Trimtab's."""

from collections.abc import Iterator
from contextlib import contextmanager

from aiokafka import errors

from trimtab.errors import AccessDeniedError, UnavailableError
from trimtab.stream.kafka.options import KafkaOptions

_ACCESS_DENIED_ERRORS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.AuthenticationFailedError,
    errors.SaslAuthenticationFailed,
    errors.UnsupportedSaslMechanismError,
)


@contextmanager
def translate_kafka_errors(options: KafkaOptions) -> Iterator[None]:
    try:
        yield
    except _ACCESS_DENIED_ERRORS as error:
        raise AccessDeniedError(f"Kafka at {options.hosts} denied access: {error}") from error
    except (errors.KafkaError, OSError) as error:
        raise UnavailableError(f"cannot reach Kafka at {options.hosts}: {str(error) or 'request timed out'}") from error
