"""Input that exceeds a limit is rejected by that limit, before it exhausts the address space."""

import gzip
import json
import random
import re
import subprocess
import sys

import pytest
import yaml

from trimtab.analysis.usage_files import csv_table
from trimtab.analysis.usage_files import reader as usage
from trimtab.errors import InvalidInputError
from trimtab.files import safe_yaml
from trimtab.kube import dump

HEADER = b"time,workload,cpu_cores,memory_bytes\n"
POD_PREFIX = b'{"kind":"Pod","metadata":{"name":"a"},"spec":{"tolerations":['
READERS = {
    "dump": "from trimtab.kube.dump import read_dump; read = lambda path: read_dump([path])",
    "usage": "from trimtab.analysis.usage_files.reader import read_usage_file as read",
    "recording": "from trimtab.stream.recording import Recording; read = lambda path: list(Recording(path).records())",
}
SCRIPT = """
import resource, sys
from trimtab.errors import InvalidInputError
size_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size_bytes + 400 * 2**20,) * 2)
try:
    read(sys.argv[1])
except InvalidInputError as error:
    print(error)
"""


def compress_below_ratio_limit(prefix, item):
    """Return about 500 KB of gzip that repeats `item`, with enough entropy to pass `MAX_COMPRESSION_RATIO`."""
    generator = random.Random(0)
    block = b"".join(item * generator.randrange(100, 500) + b" " for _ in range(2000))
    member = gzip.compress(block)
    return gzip.compress(prefix) + member * (500_000 // len(member))


CASES = {
    "gzip JSON": ("dump", lambda: compress_below_ratio_limit(b"[", b"{},"), "values per compressed byte"),
    "gzip YAML": ("dump", lambda: compress_below_ratio_limit(b"items: [", b"{},"), "values per compressed byte"),
    "gzip usage": ("usage", lambda: compress_below_ratio_limit(HEADER, b",,,\n"), "values per compressed byte"),
    "gzip recording": ("recording", lambda: compress_below_ratio_limit(b"", b"{}\n"), "values per compressed byte"),
    "JSON array": ("dump", lambda: b"[" + b"{}," * 10**7 + b"{}]", "1,000,000 objects"),
    "JSON documents": ("dump", lambda: b"{}" * 10**7, "1,000,000 objects"),
    "JSON empty arrays": ("dump", lambda: b"[]" * 10**7, "does not contain Kubernetes objects"),
    "JSON nested lists": (
        "dump",
        lambda: b"[" + (b'{"items":[' + b"{}," * 999 + b"{}]},") * 10**4 + b"{}]",
        "1,000,000 objects",
    ),
    "JSON object": ("dump", lambda: POD_PREFIX + b"{}," * 10**7 + b"{}]}}", "100,000 values"),
    "YAML object": ("dump", lambda: b"spec: [" + b"{}," * 10**7 + b"{}]", "100,000 values"),
    "YAML nested arrays": ("dump", lambda: b"items:\n" + (b"- [" + b"{}," * 999 + b"]\n") * 10**4, "kubectl get"),
    "usage with CR": ("usage", lambda: HEADER + b"1,a,1,1\r" * (2 * 10**7 + 1), "20,000,000 lines"),
    "usage row": ("usage", lambda: HEADER + b"1," * 5 * 10**7, "line 2: .*limit of 1Mi"),
    "usage replicas": ("usage", lambda: HEADER + b"1,a,1,1\n" * (10**6 + 1), "1,000,000 pod containers"),
    "usage workloads": (
        "usage",
        lambda: HEADER + b"".join(b"1,w%d,1,1\n" % index for index in range(100_001)),
        "100,000 workload containers",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_AS")
@pytest.mark.parametrize("case", CASES)
def test_oversized_input_is_rejected_in_bounded_memory(tmp_path, case):
    reader, build_content, expected_message = CASES[case]
    path = tmp_path / "input"
    path.write_bytes(build_content())
    result = subprocess.run([sys.executable, "-c", READERS[reader] + SCRIPT, path], capture_output=True, text=True)
    path.unlink()
    assert re.search(expected_message, result.stdout), result


def build_list(item_count):
    items = [{"kind": "Namespace", "metadata": {"name": f"n{index}"}} for index in range(item_count)]
    return {"kind": "List", "items": items}


@pytest.mark.parametrize("serialize", [json.dumps, yaml.safe_dump])
def test_object_limit_is_exact_and_per_file(tmp_path, monkeypatch, serialize):
    monkeypatch.setattr(dump, "MAX_OBJECTS", 10)
    path = tmp_path / "dump"
    path.write_text(serialize(build_list(9)))
    assert len(dump.read_dump([path, path]).objects) == 9
    path.write_text(serialize(build_list(10)))
    with pytest.raises(InvalidInputError, match="limit of 10 objects"):
        dump.read_dump([path])


@pytest.mark.parametrize(
    "document", [build_list(50), build_list(50)["items"], [build_list(50)], {"items": [build_list(50)]}]
)
def test_yaml_value_limit_applies_to_each_list_item(tmp_path, monkeypatch, document):
    monkeypatch.setattr(safe_yaml, "MAX_OBJECT_VALUES", 10)
    (tmp_path / "dump").write_text(yaml.safe_dump(document))
    assert len(dump.read_dump([tmp_path / "dump"]).objects) == 50


def test_empty_json_array_yields_empty_dump(tmp_path):
    (tmp_path / "dump").write_text("[ ]\n")
    assert dump.read_dump([tmp_path / "dump"]).objects == []


def test_crlf_counts_as_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_table, "MAX_LINE_COUNT", 3)
    (tmp_path / "usage").write_bytes(HEADER + b"1,a,1,1\r\n2,a,1,1\r\n")
    assert len(usage.read_usage_file(tmp_path / "usage").time_s) == 2


def test_named_pods_count_toward_instance_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "MAX_INSTANCES", 1)
    (tmp_path / "usage").write_bytes(b"pod," + HEADER + b"a,1,web,1,1\nb,1,web,1,1\n")
    with pytest.raises(InvalidInputError, match="limit of 1 pod containers"):
        usage.read_usage_file(tmp_path / "usage")
