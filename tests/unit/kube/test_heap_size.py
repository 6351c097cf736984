"""Declared heap sizes, from a pod as the API serves it to the stored container."""

import msgspec
import pytest

from trimtab.kube.conversion import convert_dict
from trimtab.units import GIB, MIB

FROM_SECRET = {"secretKeyRef": {"name": "options", "key": "value"}}
FROM_LIMIT = {"resourceFieldRef": {"resource": "limits.memory"}}


def build_env(**variables):
    return [
        {"name": name, "valueFrom" if isinstance(value, dict) else "value": value} for name, value in variables.items()
    ]


def convert_pod(**container_fields):
    spec = {"containers": [{"name": "app", **container_fields}]}
    return convert_dict({"kind": "Pod", "metadata": {"name": "web"}, "spec": spec})


@pytest.mark.parametrize(
    ("container_fields", "expected_bytes", "expected_unknown"),
    [
        ({}, 0, False),
        ({"env": None, "args": None, "ports": None}, 0, False),
        ({"env": build_env(JAVA_HOME="/opt/java", PASSWORD=FROM_SECRET), "args": None}, 0, False),
        ({"env": build_env(JAVA_TOOL_OPTIONS="-Xms1g -Xmx3g -Dx=y")}, 3 * GIB, False),
        ({"env": build_env(ANY_NAME="-XX:MaxHeapSize=512M")}, 512 * MIB, False),
        ({"command": ["java", "-Xmx2097152k", "-jar", "app.jar"]}, 2 * GIB, False),
        ({"args": ["-c", "exec java -Xmx1073741824 -jar app.jar"]}, GIB, False),
        ({"env": build_env(JAVA_OPTS="-Xmx1g"), "args": ["-Xmx2G"]}, 2 * GIB, False),
        ({"env": build_env(SIZE="768"), "args": ["-Xmx$(SIZE)m"]}, 768 * MIB, False),
        ({"env": build_env(SIZE="2g"), "args": ["sh", "-c", "java -Xmx${SIZE}"]}, 2 * GIB, False),
        ({"env": build_env(GOMEMLIMIT="1800MiB")}, 1800 * MIB, False),
        ({"env": build_env(GOMEMLIMIT="1000000")}, 1_000_000, False),
        ({"env": build_env(GOMEMLIMIT="off")}, 0, False),
        ({"args": ["GOMEMLIMIT=2GiB exec server"]}, 2 * GIB, False),
        ({"env": build_env(NODE_OPTIONS="--max-old-space-size=1536")}, 1536 * MIB, False),
        ({"command": ["node", "--max_old_space_size", "4096", "app.js"]}, 4 * GIB, False),
        ({"env": build_env(JAVA_OPTS="-XX:MaxRAMPercentage=75.0")}, 0, True),
        ({"args": ["--max-old-space-size-percentage=70"]}, 0, True),
        ({"env": build_env(GOMEMLIMIT=FROM_LIMIT)}, 0, True),
        ({"env": build_env(MEMORY=FROM_LIMIT)}, 0, True),
        ({"env": build_env(JAVA_TOOL_OPTIONS=FROM_SECRET)}, 0, True),
        ({"env": build_env(NODE_OPTIONS=FROM_SECRET), "args": ["-Xmx1g"]}, GIB, True),
        ({"env": build_env(SIZE=FROM_SECRET), "args": ["-Xmx$(SIZE)m"]}, 0, True),
    ],
)
def test_declared_heap_is_parsed(container_fields, expected_bytes, expected_unknown):
    (container,) = convert_pod(**container_fields).spec.containers
    assert (container.heap_bytes, container.has_unknown_heap) == (expected_bytes, expected_unknown)


def test_record_contains_heap_size_but_no_option_text():
    encoded = msgspec.json.encode(convert_pod(env=build_env(JAVA_OPTS="-Xmx1g -Dpassword=hunter2")))
    assert str(GIB).encode() in encoded
    assert b"Xmx" not in encoded and b"hunter2" not in encoded
