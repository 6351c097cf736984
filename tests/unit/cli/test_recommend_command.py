import csv
import io
import json
import sys

import pytest
import yaml

from tests.support import vpa_vectors
from tests.support.cli_runner import run_cli_in_process
from trimtab.units import MIB, parse_amount

CSV_HEADER = "time,namespace,workload,pod,container,cpu_cores,memory_bytes,request_cpu_cores,request_memory_bytes\n"


def build_usage_csv(*workloads, hours=72):
    """Return usage for two pods per workload, each using 0.5 cores and 600Mi and requesting 2 cores and 2Gi."""
    times_s = range(1_767_225_600, 1_767_225_600 + int(hours * 3600), 300)
    names = [f"{workload},{pod}" for workload in workloads or ["shop,web"] for pod in "ab"]
    return CSV_HEADER + "".join(f"{time_s},{name},app,0.5,600Mi,2,2Gi\n" for time_s in times_s for name in names)


@pytest.fixture
def recommend_runner(monkeypatch):
    def run_recommend(text, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return run_cli_in_process("recommend", "-", *flags)

    return run_recommend


@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        *((case, [vpa_vectors.VECTORS_DIRECTORY / f"{case}.csv.gz"]) for case in vpa_vectors.CASES),
        ("checkpoint/loaded", ["--checkpoint", vpa_vectors.CHECKPOINT_PATH]),
        (
            "checkpoint/continued",
            [
                vpa_vectors.VECTORS_DIRECTORY / "checkpoint/continued.csv.gz",
                "--checkpoint",
                vpa_vectors.CHECKPOINT_PATH,
            ],
        ),
    ],
)
def test_json_matches_upstream_vpa(case, arguments):
    document = json.loads(run_cli_in_process("recommend", *arguments, "--algorithm", "vpa", "-o", "json").stdout)
    assert document["recommendations"] == vpa_vectors.load_expected(case)["final"]["recommendations"]


def test_table_sums_replicas_and_prices_savings(recommend_runner):
    table = recommend_runner(
        build_usage_csv(), "--algorithm", "vpa", "--cpu-price", "0.04", "--memory-price", "0.005"
    ).stdout.splitlines()
    # 730 h x 2 pods x (1.413 cores x 0.04 + 1.288 GiB x 0.005)
    assert table[1].split()[:8] == ["shop/web", "app", "2", "2000m", "587m", "2Gi", "729Mi", "91.92"]
    assert table[2].split()[:6] == ["TOTAL", "4000m", "1174m", "4Gi", "1.4Gi", "91.92"]


def test_short_history_keeps_current_request(recommend_runner):
    document = json.loads(recommend_runner(build_usage_csv(hours=1 / 6), "-o", "json").stdout)
    assert document["recommendations"]["shop/web"]["app"]["target"] == {"cpu_millicores": 2000, "memory_bytes": 2**31}
    assert "too little data" in document["details"]["shop/web"]["app"]["reason"].lower()


@pytest.mark.parametrize("algorithm", ["adaptive", "vpa"])
@pytest.mark.parametrize(("hours", "has_enough_data"), [(2.5, False), (23, False), (24, True)])
def test_scale_down_requires_24_hours_of_history(recommend_runner, algorithm, hours, has_enough_data):
    document = json.loads(recommend_runner(build_usage_csv(hours=hours), "--algorithm", algorithm, "-o", "json").stdout)
    assert document["details"]["shop/web"]["app"]["enough_data"] == has_enough_data
    assert (document["totals"]["target"] != document["totals"]["current"]) == has_enough_data


def test_short_history_with_unknown_request_yields_no_patch(recommend_runner):
    result = recommend_runner(build_usage_csv(hours=1 / 6).replace(",2,2Gi", ",,"), "-o", "patch")
    assert result.stdout == ""
    assert "no patch for shop/web" in result.stderr


def test_patches_are_independent_of_row_order(recommend_runner):
    text = build_usage_csv("shop,web", "batch,CronJob/nightly", "shop,123")
    patch = recommend_runner(text, "-o", "patch").stdout
    assert patch == recommend_runner(CSV_HEADER + "".join(text.splitlines(keepends=True)[:0:-1]), "-o", "patch").stdout
    nightly, numbered, web = yaml.safe_load_all(patch)
    assert nightly["spec"]["jobTemplate"]["spec"]["template"] == web["spec"]["template"]
    assert numbered["metadata"] == {"name": "123", "namespace": "shop"}
    assert web["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"].keys() == {"cpu", "memory"}


def test_namespace_filters_report(recommend_runner):
    document = json.loads(
        recommend_runner(build_usage_csv("shop,web", "blog,web", hours=1), "-n", "blog", "-o", "json").stdout
    )
    assert list(document["recommendations"]) == ["blog/web"]


def test_names_are_escaped_in_csv_and_table(recommend_runner):
    text = build_usage_csv(",=1+1", ",\x1b[2J{0}[red]", hours=1)
    assert "'=1+1" in [
        row["workload"] for row in csv.DictReader(io.StringIO(recommend_runner(text, "-o", "csv").stdout))
    ]
    assert "\\x1b[2J{0}[red]" in recommend_runner(text).stdout


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ([], "give a usage file"),
        (["missing.csv"], "cannot read missing.csv"),
        (["usage.csv", "--algorithm", "best"], "no algorithm named 'best'"),
        (["usage.csv", "--safety", "0"], "safety must be above 0"),
        (["--prometheus", "localhost:9090"], "such as http://"),
        (["--prometheus", "http://127.0.0.1", "--prometheus-selector", 'a="b"} or up{'], "not a label selector"),
    ],
)
def test_invalid_input_exits_2_with_one_line_error(arguments, expected_error):
    result = run_cli_in_process("recommend", *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected_error in result.stderr


def add_limits(text, limits):
    header, *rows = text.splitlines()
    return f"{header},limit_cpu_cores,limit_memory_bytes\n" + "".join(f"{row},{limits}\n" for row in rows)


def get_patched_resources(result):
    (document,) = yaml.safe_load_all(result.stdout)
    return document["spec"]["template"]["spec"]["containers"][0]["resources"]


@pytest.mark.parametrize("are_limits_known", [False, True])
def test_patch_warns_about_unknown_limit(recommend_runner, are_limits_known):
    text = build_usage_csv(hours=26).replace(",2,2Gi", ",2,610Mi")
    result = recommend_runner(add_limits(text, ",") if are_limits_known else text, "-o", "patch")
    assert {name: list(amounts) for name, amounts in get_patched_resources(result).items()} == {
        "requests": ["cpu", "memory"]
    }
    assert ("the memory limit is unknown" in result.stderr) != are_limits_known


@pytest.mark.parametrize(("limit_mib", "is_raised"), [(610, True), (660, True), (1024, False)])
def test_patch_raises_limit_only_without_headroom(recommend_runner, limit_mib, is_raised):
    text = add_limits(build_usage_csv(hours=26).replace(",2,2Gi", ",2,610Mi"), f",{limit_mib}Mi")
    resources = get_patched_resources(recommend_runner(text, "-o", "patch"))
    request, limit = (parse_amount(resources[name]["memory"]) for name in ("requests", "limits"))
    assert limit >= max(request, limit_mib * MIB)
    assert (limit > limit_mib * MIB) == is_raised


@pytest.mark.parametrize("algorithm", ["adaptive", "vpa"])
def test_every_format_preserves_guaranteed_qos(recommend_runner, algorithm):
    text = add_limits(build_usage_csv(hours=26).replace(",2,2Gi", ",2,2G"), "2,2G")
    resources = get_patched_resources(recommend_runner(text, "--algorithm", algorithm, "-o", "patch"))
    assert resources["requests"] == resources["limits"] == {"cpu": "2", "memory": "1953125Ki"}
    document = json.loads(recommend_runner(text, "--algorithm", algorithm, "-o", "json").stdout)
    expected = {"cpu_millicores": 2000, "memory_bytes": 2 * 10**9}
    assert document["recommendations"]["shop/web"]["app"]["target"] == expected
    assert document["totals"]["target"] == document["totals"]["current"]
    assert "Guaranteed" in document["details"]["shop/web"]["app"]["reason"]


def test_throttling_raises_cpu_limit(recommend_runner):
    text = add_limits(build_usage_csv(hours=26).replace(",2,2Gi", ",0.4,2Gi"), "0.5,")
    details = json.loads(recommend_runner(text, "-o", "json").stdout)["details"]["shop/web"]["app"]
    assert details["throttled"]
    assert details["limits"]["cpu_millicores"] == 2000


def test_single_limit_column_is_rejected(recommend_runner):
    result = recommend_runner("time,workload,cpu_cores,memory_bytes,limit_cpu_cores\n1767225600,web,1,1Gi,2\n")
    assert result.exit_code == 2
    assert "lacks limit_memory_bytes" in result.stderr


def test_patch_omits_removed_and_injected_containers(recommend_runner):
    def build_rows(container, hours):
        return build_usage_csv(hours=hours).replace(",app,", f",{container},").removeprefix(CSV_HEADER)

    text = build_usage_csv(hours=26) + build_rows("former", 25) + build_rows("istio-proxy", 26)
    result = recommend_runner(text, "-o", "patch")
    (document,) = yaml.safe_load_all(result.stdout)
    assert [container["name"] for container in document["spec"]["template"]["spec"]["containers"]] == ["app"]
    assert "container former" in result.stderr and "container istio-proxy" in result.stderr
