"""Builds a sizing report from a usage file, VPA checkpoints or Prometheus."""

import asyncio
import sys
import time
from collections.abc import Callable

from trimtab.analysis.run_time import apply_run_times
from trimtab.analysis.sizing_report import (
    SizingReportRow,
    build_sizing_report,
    mark_removed_containers,
    parse_workload_name,
)
from trimtab.api.autoscaling import VerticalPodAutoscaler, VpaCheckpoint
from trimtab.api.objects import Workload
from trimtab.errors import InvalidInputError
from trimtab.prometheus.source import PrometheusSource
from trimtab.sizing.checkpoint import import_checkpoint
from trimtab.sizing.model import SizingModel
from trimtab.sizing.usage import find_throttled_series


def build_report_from_files(
    model: SizingModel, usage_path: str | None, checkpoint_paths: list[str], namespace: str | None
) -> list[SizingReportRow]:
    from trimtab.analysis.usage_files.reader import read_usage_file

    usage = read_usage_file(usage_path) if usage_path else None
    if checkpoint_paths:
        _load_checkpoints(model, checkpoint_paths, {key[0] for key in usage.keys} if usage else set(), namespace)
    if usage:
        usage.track_demand(model, {key[0] for key, config in usage.container_configs.items() if config.hpa_scaling})
        usage.add_to_model(model)
    configs, throttled_keys = (usage.container_configs, find_throttled_series(usage)) if usage else ({}, set())
    rows = build_sizing_report(model, configs, model.series_metadata["last_s"].max(initial=0), throttled_keys)
    rows = [row for row in rows if not namespace or parse_workload_name(row.workload, namespace).namespace == namespace]
    if not rows:
        raise InvalidInputError("there is no usage" + (f" in namespace {namespace}" if namespace else ""))
    return mark_removed_containers(apply_run_times(rows, usage) if usage else rows, model)


def build_report_from_prometheus(
    source: PrometheusSource, create_model: Callable[[], SizingModel], namespace: str | None
) -> list[SizingReportRow]:
    from rich.console import Console
    from rich.progress import Progress

    from trimtab.analysis.prometheus_report import build_prometheus_report

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress_bar:
        task = progress_bar.add_task("Reading Prometheus", total=None)

        def report_progress(completed_count: int, total_count: int) -> None:
            progress_bar.update(task, completed=completed_count, total=total_count)

        return asyncio.run(build_prometheus_report(source, create_model, namespace, time.time(), report_progress))


def read_manifests(paths: list[str]) -> list[Workload]:
    from trimtab.kube.dump import read_dump

    workloads = [kube_object for kube_object in read_dump(paths).objects if isinstance(kube_object, Workload)]
    if not workloads:
        raise InvalidInputError(f"there is no workload in --manifests {', '.join(paths)}")
    return workloads


def _load_checkpoints(model: SizingModel, paths: list[str], usage_workloads: set[str], namespace: str | None) -> None:
    """Import each checkpoint under its VPA's target, or under the VPA's name if `paths` do not contain that VPA.

    Of the spellings of that name, prefer one that is in `usage_workloads`.
    """
    from trimtab.kube.dump import read_dump

    objects = [kube_object for kube_object in read_dump(paths).objects if namespace in (None, kube_object.namespace)]
    checkpoints = [kube_object for kube_object in objects if isinstance(kube_object, VpaCheckpoint)]
    if not checkpoints:
        scope = f" of namespace {namespace}" if namespace else ""
        raise InvalidInputError(f"there is no VerticalPodAutoscalerCheckpoint{scope} in {', '.join(paths)}")
    targets = {(vpa.namespace, vpa.name): vpa.target for vpa in objects if isinstance(vpa, VerticalPodAutoscaler)}
    is_single_namespace = len({checkpoint.namespace for checkpoint in checkpoints}) == 1
    for checkpoint in checkpoints:
        target = targets.get((checkpoint.namespace, checkpoint.vpa_name))
        name = target.name if target else checkpoint.vpa_name
        candidate_names = ["/".join(target)] if target else []
        candidate_names += (
            [name, f"{checkpoint.namespace}/{name}"] if is_single_namespace else [f"{checkpoint.namespace}/{name}"]
        )
        workload = next(
            (candidate for candidate in candidate_names if candidate in usage_workloads), candidate_names[0]
        )
        import_checkpoint(model, (workload, checkpoint.container), checkpoint)
