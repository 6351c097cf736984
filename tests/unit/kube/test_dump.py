"""Reading the output of `kubectl get` in each format, and the errors for malformed input."""

import gzip
import io
import json
import sys

import pytest
import yaml

from tests.harness import objects
from trimtab.errors import InvalidInputError
from trimtab.kube import dump
from trimtab.kube.dump import read_dump

NODE = objects.build_node("a1", labels={"team": "café", "on": "2026-01-01"})
PODS = [
    objects.build_pod(name, nodeName="a1", constraints=[objects.build_spread_constraint()])
    for name in ("web-1", "web-2")
]
UNSUPPORTED_OBJECT = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x"}, "data": {"items": "1"}}
ITEMS = [NODE, UNSUPPORTED_OBJECT, *PODS]
OBJECT_LIST = {"apiVersion": "v1", "kind": "List", "items": ITEMS}
JSON_TEXT = json.dumps(OBJECT_LIST, indent=4, ensure_ascii=False)
YAML_TEXT = yaml.safe_dump(OBJECT_LIST, allow_unicode=True)


def build_typed_list(kind, items):
    untyped_items = [{key: value for key, value in item.items() if key not in ("kind", "apiVersion")} for item in items]
    return json.dumps({"kind": f"{kind}List", "apiVersion": "v1", "items": untyped_items})


@pytest.fixture
def dump_reader(tmp_path):
    def read_contents(*contents):
        paths = [tmp_path / f"dump{index}" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_dump(paths)

    return read_contents


VARIANTS = {
    "yaml": [YAML_TEXT],
    "documents": ["# saved on Monday\n---\n" + yaml.safe_dump_all(ITEMS) + "---\n"],
    "appended json": ["\n".join(json.dumps(item, indent=2) for item in ITEMS)],
    "array": [json.dumps(ITEMS)],
    "typed lists": [build_typed_list("Node", [NODE]), build_typed_list("Pod", PODS)],
    "overlapping files": [JSON_TEXT, YAML_TEXT],
    "gzip": [gzip.compress(JSON_TEXT.encode())],
    "powershell": [JSON_TEXT.replace("\n", "\r\n").encode("utf-16")],
    "powershell yaml": [YAML_TEXT.replace("\n", "\r\n").encode("utf-16")],
    "byte-order mark": [YAML_TEXT.encode("utf-8-sig")],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_all_dump_formats_yield_equal_objects(dump_reader, variant):
    expected = dump_reader(JSON_TEXT)
    assert [item.name for item in expected.objects] == ["a1", "web-1", "web-2"]
    assert dump_reader(*VARIANTS[variant]) == expected


def test_dash_reads_standard_input(dump_reader, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(YAML_TEXT.encode())))
    assert read_dump(["-"]) == dump_reader(JSON_TEXT)


def test_empty_typed_list_records_its_kind(dump_reader):
    assert dump_reader('{"kind": "PodDisruptionBudgetList", "items": null}').kinds == {"PodDisruptionBudget"}


@pytest.mark.parametrize("text", [JSON_TEXT, YAML_TEXT])
def test_unreadable_object_warns_with_line_number(dump_reader, text):
    result = dump_reader(text.replace("16Gi", "16 GB"))
    line = int(result.warnings[0].split("line ")[1].split(":")[0])
    assert len(result.objects) == 3
    assert "Node a1 cannot be read: '16 GB' is not a quantity" in result.warnings[0]
    assert any(word in text.splitlines()[line - 1] for word in ("metadata", "a1"))


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{level}: &a{level} [{f'*a{level - 1}, ' * 9}]\n" for level in range(1, 30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n".join(JSON_TEXT.splitlines()[:20]), "line 20: the file is truncated"),
        ('{"kind": "List",\n"items": [\n{"kind": "Pod",}]}', "line 3: JSON is malformed: trailing comma"),
        ("kind: Pod\nmetadata:\n\tname: a", "line 3: found character that cannot start any token"),
        ("kind: List\nitems: []\nkind: List\nitems: []", "line 3: the key 'kind' is repeated"),
        ("kind: Pod\nmetadata:\n  name: {{ .Values.name }}", "line 3: .*template"),
        ("kind: Pod\nmetadata:\n  name: a\n  labels: {version: 1}", "line 3: .*Expected `str`, got `int`"),
        ("NAME    READY\nweb-1   1/1", "line 1: expected the output of kubectl get -o json"),
        ('{"hello": "world"}', "line 1: this has no kind"),
        ("apiVersion: v1\nkind: node\nmetadata:\n  name: a\n", "line 4: there is no kind 'node'; did you mean Node"),
        (ALIAS_BOMB, "line 8: aliases expand to more than the limit"),
        ("a: &a [*a]", "line 1: the alias"),
        ("a: " + "[" * 200, "line 1: nested deeper than the limit of 100"),
        ("a: " + "[" * 200_000, "line 1: .*nest"),
        ('{"spec": ' + "[" * 200_000, "nested far deeper"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_dump_error_has_cause_and_line_number(dump_reader, content, message):
    with pytest.raises(InvalidInputError, match=message) as error:
        dump_reader(content)
    assert "\n" not in str(error.value)


def test_size_limit_applies_after_decompression(dump_reader, monkeypatch):
    monkeypatch.setattr(dump, "MAX_DUMP_BYTES", 2**20)
    with pytest.raises(InvalidInputError, match="more than the limit of 1Mi"):
        dump_reader(gzip.compress(b" " * 2**21))


def test_gzip_bomb_is_rejected_by_compression_ratio(dump_reader):
    with pytest.raises(InvalidInputError, match="decompresses to more than the limit of 500 times its size"):
        dump_reader(gzip.compress(b" " * 2**22) * 1100)


def test_compressed_empty_objects_are_rejected_before_parsing(dump_reader):
    with pytest.raises(InvalidInputError, match="decompresses to more than the limit"):
        dump_reader(gzip.compress(b"[" + b"{}," * 3_000_000 + b"{}]"))
