"""`trimtab recommend` on usage files with HPA columns."""

import json
import math
import re

import pytest
import yaml

from tests.support.cli_runner import run_cli_in_process

HPA_COLUMNS = "hpa_min_replicas,hpa_max_replicas,hpa_cpu_target_percent"
HEADER = f"time,workload,pod,cpu_cores,memory_bytes,request_cpu_cores,{HPA_COLUMNS}"


def build_csv(get_cores, hpa="2,20,70", *, hours=48, pods="ab", memory="200Mi", request="4", extra_columns=("", "")):
    """Return a file in which each of `pods` uses `get_cores(hour)`."""
    rows = (
        f"{1_767_225_600 + step * 900},web,{pod},{get_cores(step / 4):.3f},{memory},{request},{hpa}{extra_columns[1]}"
        for step in range(hours * 4)
        for pod in pods
    )
    return "\n".join([HEADER + extra_columns[0], *rows])


def get_daily_cores(hour):
    return 0.6 - 0.4 * math.cos(hour / 12 * math.pi)


@pytest.fixture
def run_recommend(tmp_path):
    def run_command(text, *flags):
        (tmp_path / "usage.csv").write_text(text)
        return run_cli_in_process("recommend", str(tmp_path / "usage.csv"), *flags)

    return run_command


@pytest.fixture
def get_result(run_recommend):
    def get_request_and_details(text, *flags):
        report = json.loads(run_recommend(text, "-o", "json", *flags).stdout)
        details = report["details"]["web"]["app"] | {"totals": report["totals"]}
        return report["recommendations"]["web"]["app"]["target"]["cpu_millicores"], details

    return get_request_and_details


@pytest.mark.parametrize("algorithm", ["adaptive", "vpa"])
def test_report_has_request_capacities_and_mean_totals(get_result, algorithm):
    request, details = get_result(build_csv(get_daily_cores), "--algorithm", algorithm)
    hpa = details["hpa"]
    assert 2000 / 10 / 0.7 <= request < 700 and hpa["peak_demand_millicores"] == 2000
    assert hpa["capacity_at_max_replicas_millicores"] == {"current": 80_000, "target": 20 * request}
    assert "CPU capacity at maxReplicas (20) from 80 to " in details["reason"]
    assert details["totals"]["target"]["cpu_millicores"] == round(request * hpa["mean_replicas"]["target"]) > 1500


def test_memory_cost_favours_fewer_larger_pods(get_result):
    small_request, _ = get_result(build_csv(get_daily_cores))
    large_request, _ = get_result(build_csv(get_daily_cores, memory="16Gi"))
    repriced_request, _ = get_result(build_csv(get_daily_cores), "--cpu-price=0.01", "--memory-price=0.1")
    assert min(large_request, repriced_request) > 2 * small_request


@pytest.mark.parametrize(
    ("get_cores", "minimum", "maximum", "expected_bound"),
    [
        (lambda hour: 3.5 if hour == 30 else 0.1, 1000, 1060, "peak"),
        (lambda hour: 0.35, 570, 610, "idle"),
        (lambda hour: 0.9 if hour == 0 else 0.1, 900, 900, "startup"),
    ],
)
def test_request_covers_peak_idle_and_startup_usage(get_result, get_cores, minimum, maximum, expected_bound):
    request, details = get_result(build_csv(get_cores))
    assert minimum <= request <= maximum and details["hpa"]["limited_by"] == expected_bound


def test_one_row_per_time_is_total_demand(get_result):
    assert get_result(build_csv(lambda _: 0.7, pods="a"))[0] == get_result(build_csv(lambda _: 0.35))[0]


def test_unknown_request_gets_recommendation(get_result):
    request, details = get_result(build_csv(lambda _: 0.35, request=""))
    assert 570 <= request <= 610 and details["hpa"]["capacity_at_max_replicas_millicores"]["current"] is None


def test_request_stays_within_cpu_limit(get_result):
    limits = ",limit_cpu_cores,limit_memory_bytes", ",1,"
    request, details = get_result(build_csv(lambda _: 0.9, "2,4,70", request="0.5", extra_columns=limits))
    assert request == details["limits"]["cpu_millicores"] == 1000 and details["hpa"]["limited_by"] == "maximum"


def test_short_history_keeps_request(get_result):
    request, details = get_result(build_csv(get_daily_cores, hours=12))
    assert (request, details["hpa"]) == (4000, None) and "less than 24 hours" in details["reason"]


def test_patch_offers_hpa_change_in_comments(run_recommend, get_result):
    text = build_csv(lambda _: 0.2, "6,20,50", pods="abcdef")
    result, (request, details) = run_recommend(text, "-o", "patch"), get_result(text)

    def get_cpu(document):
        return document["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["cpu"]

    (patch,) = yaml.safe_load_all(result.stdout)
    assert get_cpu(patch) == f"{request}m" and "a change to an HPA would save more" in result.stderr
    _, offered_patch, hpa_patch = yaml.safe_load_all(re.sub("^# ", "", result.stdout, flags=re.M))
    alternative = details["hpa"]["alternative"]
    assert get_cpu(offered_patch) == f"{alternative['cpu_requests_millicores']['app']}m"
    assert hpa_patch["spec"]["metrics"][0]["resource"]["target"]["averageUtilization"] == 80
    assert "an HPA with a CPU target of 80%" in details["reason"] and alternative["saving_percent"] >= 30


def test_lower_min_replicas_is_offered_for_idle_pods_with_large_memory(get_result):
    _, details = get_result(build_csv(lambda _: 0.02, "6,20,80", pods="abcdef", memory="2Gi"))
    assert details["hpa"]["alternative"]["min_replicas"] == 2


@pytest.mark.parametrize(("hpa", "expected"), [("2.0,20.00,70%", (2, 20, 70)), (",5,150", (1, 5, 150)), (",,", None)])
def test_hpa_cells_are_parsed(get_result, hpa, expected):
    details = get_result(build_csv(get_daily_cores, hpa))[1]["hpa"]
    assert (details and (details["min_replicas"], details["max_replicas"], details["cpu_target_percent"])) == expected


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (build_csv(abs, "5,3,70", hours=1), "hpa_min_replicas is above hpa_max_replicas"),
        (build_csv(abs, "2,,70", hours=1), "hpa_max_replicas is empty"),
        (build_csv(abs, "2,20,0.7", hours=1), "hpa_cpu_target_percent '0.7' is not a whole percentage"),
        (build_csv(abs, "-1,20,70", hours=1), "hpa_min_replicas '-1' is not a whole number above 0"),
        (build_csv(abs, "2,0,70", hours=1), "hpa_max_replicas '0' is not a whole number above 0"),
        (build_csv(abs, hours=1)[:-2] + "60", "the same time but other HPA values"),
        (build_csv(abs, hours=1).replace("hpa_max", "max"), "lacks hpa_max_replicas"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_invalid_hpa_cells_are_rejected(run_recommend, text, expected_error):
    result = run_recommend(text)
    assert result.exit_code == 2 and expected_error in result.stderr
