"""List the names that the importable Trimtab writes or accepts, one per line.

`release-0.1.0/` holds what these functions returned for that release, and `string-constants.txt`, which was extracted
from its source. Never regenerate those files. To pin another release, put its `libs` and `services` on PYTHONPATH and
run `python -m tests.compatibility.serialized_names OUTPUT_DIRECTORY`.
"""

import ast
import dataclasses
import gzip
import json
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager
from enum import Enum
from importlib import import_module
from inspect import signature
from pathlib import Path

import msgspec
import yaml
from msgspec import inspect
from prometheus_client import REGISTRY

import trimtab.telemetry
from tests.support.cli_runner import run_cli_in_process
from trimtab.api import codec
from trimtab.api.records import Record
from trimtab.api.topics import Partitioner, Topic
from trimtab.cluster.original_resources import OriginalsByContainer
from trimtab.stream.kafka.serialization import serialize_record
from trimtab.stream.recording import RecordingHeader
from trimtab_cli.main import build_cli

SOURCE_ROOT = Path(trimtab.__file__).parents[2]
REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = REPOSITORY_ROOT / "tests" / "data"
RELEASE_DIRECTORY = Path(__file__).with_name("release-0.1.0")
EXAMPLE_RECORDING = REPOSITORY_ROOT / "examples" / "zone-outage.jsonl.gz"
SKEWED_RECORDING = REPOSITORY_ROOT / "tests" / "replay" / "recordings" / "skewed-zones-v1.jsonl.gz"

_ROOT_TYPES = {"record": Record, "recording-header": RecordingHeader, "original-sizes": OriginalsByContainer}
# The keys of these JSON objects are topology keys and domains, not field names.
_MAP_FIELDS = {"to", "counts", "predicted", "crowding", "landed"}
_WORKLOAD_FILTERS = ("all", "at-risk", "skewed", "oversized", "vpa", "no-vpa")


def read_release_lines(name):
    lines = (RELEASE_DIRECTORY / f"{name}.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def walk_type(node, path):
    """Yield `(path, type, None)` for each tag and leaf under `node`, and `(path, None, field)` for each field."""
    if isinstance(node, inspect.StructType | inspect.NamedTupleType):
        if getattr(node, "tag", None):
            path = f"{node.tag_field}={node.tag}"
            yield path, node, None
        for index, field in enumerate(node.fields):
            field_path = f"{path}[{index}]" if getattr(node, "array_like", True) else f"{path}.{field.encode_name}"
            yield field_path, None, field
            yield from walk_type(field.type, field_path)
    elif isinstance(node, inspect.UnionType):
        for member in node.types:
            yield from walk_type(member, path)
    elif isinstance(node, inspect.TupleType):
        for index, item_type in enumerate(node.item_types):
            yield from walk_type(item_type, f"{path}[{index}]")
    elif isinstance(node, inspect.CollectionType):
        yield from walk_type(node.item_type, f"{path}[]")
    elif isinstance(node, inspect.DictType):
        yield from walk_type(node.key_type, f"{path}.<key>")
        yield from walk_type(node.value_type, f"{path}.*")
    else:
        yield path, node, None


def walk_stored_types():
    for name, root_type in _ROOT_TYPES.items():
        yield from walk_type(inspect.type_info(root_type), name)


def list_record_fields():
    """Include scalar defaults: a field at its default is omitted, so a new default changes what old records mean."""
    for path, node, field in walk_stored_types():
        if field:
            if isinstance(field.default, str | int | float):
                yield f"{path} default {msgspec.json.encode(field.default).decode()}"
        elif isinstance(node, inspect.LiteralType | inspect.EnumType):
            values = node.values if isinstance(node, inspect.LiteralType) else [member.value for member in node.cls]
            yield from (f"{path} value {json.dumps(value)}" for value in values)
            if isinstance(node, inspect.EnumType) and issubclass(node.cls, str):
                yield f"{path} str"  # A string field may become an enum; the string constants pin its values.
        else:
            yield f"{path} {type(node).__name__.removesuffix('Type').lower()}"


def list_array_fields():
    return (f"{path} {field.name}" for path, _, field in walk_stored_types() if field and path.endswith("]"))


def list_kafka_names():
    yield from (f"topic {topic.value}" for topic in Topic)
    for line in (DATA_DIRECTORY / "records-v1.jsonl").read_bytes().splitlines():
        record = codec.decode_record(line)
        for topic, partition, key, _, headers in serialize_record(record, Partitioner(record.cluster, 6)):
            yield " ".join(["message", topic.value, str(partition), key.decode(), *dict(headers)])


def list_metrics():
    # Labelled metrics have no samples until they are used, and no public attribute lists their label names.
    for collector, names in REGISTRY._collector_to_names.items():
        if names and names[0].startswith("trimtab_"):
            (metric,) = collector.describe()
            yield f"{metric.name} {metric.type} {{{','.join(sorted(collector._labelnames))}}}"


def list_flags():
    group = build_cli()
    for name, command in {"trimtab": group, **group.commands}.items():
        for parameter in command.params:
            flags = [flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-")]
            yield from (f"{name} {flag} {parameter.envvar or ''}".strip() for flag in flags)
            if isinstance(parameter.default, Enum):
                yield from (f"{name} {flags[0]}={member.value}" for member in type(parameter.default))


def list_chart_values():
    chart_directory = SOURCE_ROOT / "deploy" / "helm" / "trimtab"
    yield from list_key_paths(yaml.safe_load((chart_directory / "values.yaml").read_text()), "values")


def list_algorithm_api():
    """List the API of third-party algorithms. Names are strings here, so that refactoring tools skip them."""
    algorithm, table = import_module("trimtab.sizing.algorithm"), import_module("trimtab.sizing.table")
    for module, name in ((algorithm, "Estimates"), (algorithm, "Samples"), (algorithm, "History"), (table, "Column")):
        for index, field in enumerate(dataclasses.fields(getattr(module, name))):
            yield f"{name}[{index}] {field.name}"
    base_class = vars(algorithm)["Algorithm"]
    for name, member in vars(base_class).items():
        if callable(member):
            yield f"Algorithm.{name}({', '.join(signature(member).parameters)})"
        elif not name.startswith("_"):
            yield f"Algorithm.{name}"
    subclass = type("Subclass", (base_class,), dict.fromkeys(base_class.__abstractmethods__))
    yield from (f"Algorithm().{name}" for name in vars(subclass(None, 1.0)))


def list_string_constants():
    for directory in ("libs", "services"):
        for path in (SOURCE_ROOT / directory).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node.value


def list_key_paths(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            key_path = f"{path}.{'*' if path.rpartition('.')[2] in _MAP_FIELDS else key}"
            yield key_path
            yield from list_key_paths(item, key_path)
    elif isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, f"{path}[]")


def list_csv_columns(text, name):
    return [f"{name}[{index}] {column}" for index, column in enumerate(text.splitlines()[0].split(","))]


def run_command(*arguments):
    exit_code, stdout, stderr = run_cli_in_process(*arguments)
    assert exit_code == 0, stderr
    return stdout


def list_json_keys(name, *arguments):
    return list_key_paths(json.loads(run_command(*arguments, "-o", "json")), name)


def write_usage_file(path, hour_count):
    rows = [f"{hour * 3600},web,{name},0.5,100000000" for hour in range(hour_count) for name in ("app", "proxy")]
    path.write_text("\n".join(["time,workload,container,cpu_cores,memory_bytes", *rows]))


def list_offline_outputs():
    dump_path = DATA_DIRECTORY / "cluster-dump.json.gz"
    yield from list_json_keys("plan", "plan", dump_path)
    yield from list_json_keys("plan-lose", "plan", dump_path, "--lose", "topology.kubernetes.io/zone=zone-a")
    with tempfile.TemporaryDirectory() as directory:
        usage_path, requests_path = Path(directory, "usage.csv"), Path(directory, "requests.csv")
        write_usage_file(usage_path, hour_count=2)
        yield from list_json_keys("recommend", "recommend", usage_path)
        yield from list_csv_columns(run_command("recommend", usage_path, "-o", "csv"), "recommend.csv")
        write_usage_file(usage_path, hour_count=10 * 24)
        yield from list_json_keys("backtest", "backtest", usage_path, "--algorithm", "krr", "--requests", requests_path)
        yield from list_csv_columns(requests_path.read_text(), "backtest-requests.csv")


@contextmanager
def serve_replay(recording_path):
    """Yield the JSON output of `trimtab replay --serve` and the URL of its console."""
    arguments = ["replay", recording_path, "-o", "json", "--serve", "--listen", "127.0.0.1:0"]
    with (
        tempfile.TemporaryFile() as stdout,
        subprocess.Popen(
            [sys.executable, "-m", "trimtab_cli", *arguments], stdout=stdout, stderr=subprocess.PIPE, text=True
        ) as process,
    ):
        try:
            stderr = ""
            while not (match := re.search(r"http://127\.0\.0\.1:\d+", stderr)):
                line = process.stderr.readline()
                assert line, stderr
                stderr += line
            stdout.seek(0)
            yield json.load(stdout), match[0]
        finally:
            process.kill()


def fetch_text(url):
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.read().decode()


def list_console_outputs(url):
    for path in ("/api/overview", "/api/workloads", "/api/drill", "/workloads.json", "/api/missing"):
        yield from list_key_paths(json.loads(fetch_text(url + path)), path)
    yield from list_csv_columns(fetch_text(f"{url}/workloads.csv"), "/workloads.csv")
    workloads = json.loads(fetch_text(f"{url}/workloads.json"))["workloads"]
    for query in [*(f"sort={key}" for key in workloads[0]), *(f"only={name}" for name in _WORKLOAD_FILTERS)]:
        if "error" not in json.loads(fetch_text(f"{url}/api/workloads?{query}")):
            yield f"/api/workloads?{query}"
    for workload in workloads:
        name = "{namespace}/{kind}/{name}".format_map(workload)
        yield from list_key_paths(json.loads(fetch_text(f"{url}/api/workloads/{name}")), "/api/workloads/NAME")
        yield from list_json_keys("explain", "explain", name, "--server", url)


def collect_replay_outputs():
    """Return the output keys of `replay`, `explain` and the console, and the decisions of the example recording."""
    with serve_replay(EXAMPLE_RECORDING) as (document, url):
        keys = [*list_key_paths(document, "replay"), *list_console_outputs(url)]
        fields = ("phase", "verb", "pod", "code")
        decisions = [" ".join(action.get(field, "?") for field in fields).strip() for action in document["actions"]]
    # The example ends with no violation. This one is truncated before its first eviction, so its plan is not empty.
    lines = gzip.decompress(SKEWED_RECORDING.read_bytes()).splitlines(keepends=True)
    end_index = next(index for index, line in enumerate(lines) if b'"terminating":true' in line or b'"Gone"' in line)
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "skewed.jsonl")).write_bytes(b"".join(lines[:end_index]))
        with serve_replay(path) as (document, url):
            keys += [*list_key_paths(document, "replay"), *list_console_outputs(url)]
    return keys, decisions


COLLECTORS = {
    "record-fields": list_record_fields,
    "kafka": list_kafka_names,
    "algorithm-api": list_algorithm_api,
    "metrics": list_metrics,
    "flags": list_flags,
    "chart-values": list_chart_values,
    "offline-outputs": list_offline_outputs,
}


def write_names(output_directory):
    keys, decisions = collect_replay_outputs()
    lines_by_name = {name: collect() for name, collect in COLLECTORS.items()}
    lines_by_name |= {"array-fields": list_array_fields(), "replay-outputs": keys}
    files = {name: sorted(set(lines)) for name, lines in lines_by_name.items()} | {"zone-outage-decisions": decisions}
    for name, lines in files.items():
        (output_directory / f"{name}.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_names(Path(sys.argv[1]))
