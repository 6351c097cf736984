"""The output of `kubectl cluster-info dump`, with container logs that a fake kubelet cannot provide."""

import json

import pytest
import yaml

from tests.harness import objects
from trimtab.errors import InvalidInputError
from trimtab.kube.dump import read_dump

LOGS = {
    "empty": b"",
    "no final newline": b"started",
    "object": json.dumps(objects.build_pod("logged"), indent=4).encode() + b"\n",
    "binary": b"\xff\x00\x1b[0m\n",
    "other marker": b"==== END logs for container app of pod shop/other ====\n---\n{\n",
}
SERIALIZERS = {
    "json": lambda document: json.dumps(document, indent=4) + "\n",
    "yaml": lambda document: "---\n" + yaml.safe_dump(document),
}


def build_cluster_info(log, output_format="json"):
    def serialize_list(kind, *items):
        return SERIALIZERS[output_format]({"kind": f"{kind}List", "apiVersion": "v1", "items": list(items)}).encode()

    parts = [serialize_list("Node", objects.build_node("a1"))]
    for namespace in ("kube-system", "shop"):
        marker = f"logs for container app of pod {namespace}/web ====\n".encode()
        parts += serialize_list("Event"), serialize_list("Pod", objects.build_pod("web", namespace))
        parts += b"==== START ", marker, log, b"==== END ", marker
    return b"".join(parts)


def read_content(tmp_path, content):
    (tmp_path / "dump").write_bytes(content)
    return read_dump([tmp_path / "dump"])


CONTENTS = {
    **{f"{name} in {form}": build_cluster_info(log, form) for name, log in LOGS.items() for form in SERIALIZERS},
    "PowerShell": build_cluster_info(b"started\n").decode().replace("\n", "\r\n").encode("utf-16"),
    "trailer": build_cluster_info(b"") + b"Cluster info dumped to standard output\n",
}


@pytest.mark.parametrize("name", CONTENTS)
def test_container_logs_are_skipped(tmp_path, name):
    dump = read_content(tmp_path, CONTENTS[name])
    assert [(item.namespace, item.name) for item in dump.objects] == [
        ("", "a1"),
        ("kube-system", "web"),
        ("shop", "web"),
    ]
    assert dump.cluster_info_namespace_count == 2


def test_truncated_log_is_rejected(tmp_path):
    content = build_cluster_info(b"started\n").partition(b"==== END")[0]
    with pytest.raises(InvalidInputError, match=f"line {len(content.splitlines()) - 1}: the file is truncated"):
        read_content(tmp_path, content)


def test_error_position_counts_log_lines(tmp_path):
    content = build_cluster_info(b"one\ntwo\n") + b"Error from server (Forbidden)\n"
    with pytest.raises(InvalidInputError, match=f"line {len(content.splitlines())}: "):
        read_content(tmp_path, content)
