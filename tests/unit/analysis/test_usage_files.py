import gzip
import math
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab.analysis.usage_files.reader import read_usage_file
from trimtab.api.objects import Resources
from trimtab.errors import InvalidInputError
from trimtab.files.reader import read_utf8

HEADER = "time,workload,cpu_cores,memory_bytes\n"
CANONICAL_CSV = HEADER + "1768471200,café,0.25,536870912\n1768471260,café,1.125,1073741824\n"
EXPECTED_ROWS = [(1768471200, "café", 250, 536870912), (1768471260, "café", 1125, 1073741824)]


@pytest.fixture(scope="module")
def usage_reader(tmp_path_factory):
    path = tmp_path_factory.mktemp("usage") / "usage.csv"

    def read_usage(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_usage_file(path)

    return read_usage


def list_rows(usage):
    names = [usage.keys[index][0] for index in usage.instance]
    return list(zip(usage.time_s, names, usage.cpu_millicores, usage.memory_bytes, strict=True))


def replace_timestamps(first_timestamp, second_timestamp):
    return CANONICAL_CSV.replace("1768471200", first_timestamp).replace("1768471260", second_timestamp)


VARIANTS = {
    "canonical": CANONICAL_CSV,
    "gzip": gzip.compress(CANONICAL_CSV.encode(), mtime=0),
    "byte-order mark": CANONICAL_CSV.encode("utf-8-sig"),
    "UTF-16 with CRLF": CANONICAL_CSV.replace("\n", "\r\n").encode("utf-16"),
    "no final line break": CANONICAL_CSV.rstrip(),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "decimal commas and tabs": CANONICAL_CSV.replace(",", "\t").replace(".", ","),
    "thousands": CANONICAL_CSV.replace("536870912", '"536,870,912"'),
    "German thousands": CANONICAL_CSV.replace(",", ";").replace(".", ",").replace("536870912", "536.870.912"),
    "title": "Usage, January\n\n" + CANONICAL_CSV,
    "headers": CANONICAL_CSV.replace(HEADER, "Time, WORKLOAD ,CPU cores,memoryBytes\n"),
    "empty rows and comments": CANONICAL_CSV.replace("\n1", "\n\n,,,\n  \n# exported\n1"),
    "joined files": CANONICAL_CSV.replace("\n1768471260", f"\n{HEADER}1768471260"),
    "one name capitalised": CANONICAL_CSV.replace("café", "Café", 1),
    "spaces": CANONICAL_CSV.replace(",", " , "),
    "quantities": HEADER + "1768471200,café,250m,512Mi\n1768471260,café,1125m,1 GiB\n",
    "any order": HEADER + "".join(CANONICAL_CSV.splitlines(keepends=True)[:0:-1]),
    "other columns": "memory_bytes,note,workload,cpu_cores,time\n"
    '536870912,"two\nlines",café,0.25,1768471200\n1073741824,,café,1.125,1768471260\n',
    "ISO": replace_timestamps("2026-01-15T10:00:00Z", "2026-01-15 11:01:00+01:00"),
    "no zone": replace_timestamps("2026-01-15 10:00", "2026/01/15 10:01:00 UTC"),
    "milliseconds": replace_timestamps("1768471200000", "1768471260000"),
    "day first": replace_timestamps("15.01.2026 10:00", "15/01/2026 10:01"),
    "month first": replace_timestamps("1/15/2026 10:00 AM", "Jan 15 2026 10:01"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_format_variant_parses_to_same_rows(usage_reader, variant):
    assert list_rows(usage_reader(VARIANTS[variant])) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "expected CSV with the header"),
        (HEADER, "no rows"),
        (CANONICAL_CSV.replace("cpu_cores", "cpu"), "no column named cpu_cores"),
        (CANONICAL_CSV.replace("memory_bytes", "memory_bytes,Time"), "two columns named time"),
        ("Title\n" + CANONICAL_CSV + "\n,,,\n1768471320,web,lots,1\n", "line 7: cpu_cores 'lots'"),
        (CANONICAL_CSV + "1768471320,web,1", "line 4: there are 3 fields"),
        (HEADER.replace("\n", ',note\n1,a,1,1,"open\n2,a,1,1,\n'), "line 2: .* quote left open"),
        (CANONICAL_CSV + ",web,1,1", "line 4: the time is missing"),
        (CANONICAL_CSV + "1768471320,,1,1", "line 4: the workload is missing"),
        (replace_timestamps("01/02/2026 10:00", "01/02/2026 10:01"), "line 2: .* day or the month first"),
        (replace_timestamps("10:00", "10:01"), "line 2: .* not a time"),
        (replace_timestamps("2026-01-15 10:00 CST", "1"), "line 2: .* not a time"),
        (replace_timestamps("46037.41667", "46037.41736"), "day number"),
        (HEADER.replace(",", "\t") + "1\tweb\t1,250\t100\n", "line 2: .* decimals or thousands"),
        (CANONICAL_CSV.encode("latin-1"), "line 2: this is not UTF-8"),
        (gzip.compress(CANONICAL_CSV.encode(), mtime=0)[:-9], "corrupt gzip"),
    ],
)
def test_invalid_file_error_names_cause_and_line(usage_reader, content, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        usage_reader(content)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 10**6), st.sampled_from(["", "1", "0" * 9 + "1", "0" * 20 + "1"])), min_size=1)
)
def test_cpu_is_rounded_up_exactly(usage_reader, values):
    texts = [f"{millicores // 1000}.{millicores % 1000:03}{extra_digits}" for millicores, extra_digits in values]
    usage = usage_reader(HEADER + "".join(f"{time_s},web,{text},1\n" for time_s, text in enumerate(texts)))
    assert usage.cpu_millicores.tolist() == [math.ceil(Decimal(text) * 1000) for text in texts]


def test_optional_columns_are_parsed(usage_reader):
    usage = usage_reader(
        "time,namespace,workload,pod,container,cpu_cores,memory_bytes,oom,request_cpu_cores,request_memory_bytes\n"
        "2,shop,web,b,app,,,TRUE,,2Ki\n1,shop,web,a,app,1,5,,500m,1Ki\n"
    )
    assert usage.keys == [("shop/web", "a", "app"), ("shop/web", "b", "app")]
    assert math.isnan(usage.oom_request_bytes[0]) and usage.oom_request_bytes[1] == 2048
    assert math.isnan(usage.cpu_millicores[1])
    assert usage.container_configs["shop/web", "app"].requests == Resources(500, 2048)


def test_line_limit_is_checked_before_parsing(usage_reader):
    with pytest.raises(InvalidInputError, match="limit of 20,000,000 lines"):
        usage_reader(HEADER + "\n" * 20_000_000)


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_size_limit_applies_to_plain_and_gzip_files(tmp_path, encode):
    (tmp_path / "large").write_bytes(encode(bytes(2**21 + 1)))
    with pytest.raises(InvalidInputError, match="limit of 2Mi"):
        read_utf8(tmp_path / "large", 2**21)


def test_names_use_most_frequent_case(usage_reader):
    names = ["shop/StatefulSet/db", "shop/statefulset/db", "Shop/StatefulSet/DB", "shop/StatefulSet/db"]
    usage = usage_reader(
        HEADER + "".join(f"{1768471200 + 60 * index},{name},1,1Gi\n" for index, name in enumerate(names))
    )
    assert usage.keys == [("shop/StatefulSet/db", "", "app")]
