"""The table of services agrees with the services themselves."""

from unittest.mock import Mock

import pytest

from trimtab_runtime.service_registry import SERVICES, ServiceDependencies, define_service


@pytest.fixture(scope="module")
def services():
    return {name: define_service(name, ServiceDependencies(kube=Mock())) for name in SERVICES}


def test_entry_has_lease_name_if_processor_needs_lease(services):
    for name, service in services.items():
        assert service.name == name
        assert SERVICES[name].lease_name == (f"trimtab-{name}" if service.processor_class.needs_lease else None)


@pytest.mark.parametrize(
    ("role", "expected_name"),
    [("publishes_objects", "watcher"), ("executes_actions", "evictor"), ("stays_ready_during_outages", "admission")],
)
def test_role_belongs_to_one_service(services, role, expected_name):
    assert [name for name, service in services.items() if getattr(service, role)] == [expected_name]
