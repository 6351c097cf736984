"""`trimtab plan`: lists the violations of a policy and the moves that would resolve them, without changing anything."""

import gc
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab.errors import InvalidInputError
from trimtab.formatting.text import escape_unprintable
from trimtab.settings import Settings
from trimtab_cli.flags.common import OUTPUT_OPTION, AllNamespacesFlag, OutputFormat, build_option
from trimtab_cli.flags.settings import SETTINGS_HELP, SchedulerFlag, validate_schedulers

if TYPE_CHECKING:
    from trimtab.analysis.outage_simulation import OutageResult
    from trimtab.api.objects import Selector
    from trimtab.cluster.view import ClusterView


def execute_command(
    files: Annotated[
        list[str] | None,
        typer.Argument(help="The output of kubectl get -o json or -o yaml, or -. By default, the live cluster."),
    ] = None,
    policy: Annotated[
        str | None, build_option("FILE", "Plan as this descheduler policy allows, not as --rebalance.")
    ] = None,
    default_constraints: Annotated[
        bool, build_option(None, SETTINGS_HELP["default_constraints"], "--default-constraints")
    ] = False,
    surge: Annotated[
        bool,
        build_option(None, "Plan as run --surge does, and show which moves start the replacement first.", "--surge"),
    ] = False,
    consolidate: Annotated[bool, build_option(None, SETTINGS_HELP["consolidate"], "--consolidate")] = False,
    max_node_utilization_percent: Annotated[
        int, build_option("NUMBER", SETTINGS_HELP["max_node_utilization_percent"], min=0, max=100)
    ] = Settings().max_node_utilization_percent,
    min_replicas: Annotated[
        int, build_option("NUMBER", SETTINGS_HELP["min_replicas"], min=0)
    ] = Settings().min_replicas,
    feature_gates: Annotated[list[str] | None, build_option("NAME=BOOL", SETTINGS_HELP["feature_gates"])] = None,
    scheduler: SchedulerFlag = None,
    lose: Annotated[str | None, build_option("KEY=VALUE", "Simulate an outage of all nodes with this label.")] = None,
    check: Annotated[
        bool, build_option(None, "Exit 1 on a violation; with --lose, on a workload at risk.", "--check")
    ] = False,
    output: Annotated[OutputFormat, OUTPUT_OPTION] = OutputFormat.TABLE,
    namespace: Annotated[str | None, build_option("NAME", "Only this namespace.", "--namespace", "-n")] = None,
    all_namespaces: AllNamespacesFlag = False,
    selector: Annotated[
        str | None, build_option("SELECTOR", "Only pods with these labels.", "--selector", "-l")
    ] = None,
    own_namespace: Annotated[str, build_option("NAME", SETTINGS_HELP["namespace"])] = Settings().namespace,
    kubeconfig: Annotated[Path | None, build_option("FILE", "By default $KUBECONFIG, then ~/.kube/config.")] = None,
    context: Annotated[str | None, build_option("NAME", "The kubeconfig's context to use.")] = None,
    workload_kind: Annotated[
        list[str] | None, build_option("PLURAL.GROUP", "A custom kind that owns pods, to read from the live cluster.")
    ] = None,
) -> None:
    """Show violations and the fewest moves that resolve them. Changes nothing."""
    namespace = None if all_namespaces else namespace
    if lose is not None and not all(lose.partition("=")[:2]):
        raise InvalidInputError(f"--lose {lose!r} must be a node label, such as topology.kubernetes.io/zone=zone-a")

    # All objects that are read live until exit, so garbage collection would only scan them repeatedly.
    gc.disable()
    try:
        from trimtab.analysis.cluster_plan import ClusterPlan, plan_cluster
        from trimtab.cluster.selectors import parse_selector
        from trimtab.descheduling.background_evictions import parse_feature_gates
        from trimtab_cli.plan import formats, sources

        pod_selector = parse_selector(selector or "")
        settings = Settings(
            namespace=own_namespace,
            rebalance=True,
            default_constraints=default_constraints,
            surge=surge,
            consolidate=consolidate,
            max_node_utilization_percent=max_node_utilization_percent,
            min_replicas=min_replicas,
            feature_gates=tuple(feature_gates or ()),
            schedulers=validate_schedulers(scheduler),
        )
        parse_feature_gates(settings.feature_gates)
        descheduler_policy = sources.load_policy(policy, settings)
        if files:
            cluster = sources.load_cluster_from_files(files, descheduler_policy)
        else:
            cluster = sources.load_cluster_from_api(kubeconfig, context, workload_kind or [], descheduler_policy)
        result: ClusterPlan | OutageResult
        if lose is None:
            result = plan_cluster(
                cluster.view,
                descheduler_policy,
                time.time(),
                namespace=namespace or "",
                selector=pod_selector,
                settings=settings,
            )
            notes = [
                *descheduler_policy.warnings,
                *sources.list_usage_notes(descheduler_policy),
                *cluster.notes,
                *([] if result.workload_count else ["no pods match"]),
            ]
            has_failed_check = bool(result.violations)
        else:
            result = _simulate_selected_outage(cluster.view, lose, namespace or "", pod_selector, settings)
            notes, has_failed_check = cluster.notes, any(impact.is_at_risk for impact in result.impacts)
        is_json = output is OutputFormat.JSON
        sys.stdout.write(
            formats.format_json(result, cluster.missing_kinds, notes) if is_json else formats.format_tables(result)
        )
    finally:
        gc.freeze()
        gc.enable()
    for note in notes:
        print(f"trimtab: {escape_unprintable(note)}", file=sys.stderr)
    if check and has_failed_check:
        raise typer.Exit(1)


def _simulate_selected_outage(
    view: "ClusterView", label: str, namespace: str, selector: "Selector", settings: Settings
) -> "OutageResult":
    """Simulate an outage of the nodes with `label` (KEY=VALUE), and keep the impacts on the selected workloads."""
    from msgspec.structs import replace

    from trimtab.analysis.cluster_plan import build_offline_sizer, select_workloads
    from trimtab.analysis.outage_simulation import simulate_outage

    key, _, value = label.partition("=")
    outage = simulate_outage(view, key, value, settings, build_offline_sizer(view, settings).mutate_pod)
    workloads = set(select_workloads(view, namespace, selector))
    return replace(outage, impacts=tuple(impact for impact in outage.impacts if impact.workload in workloads))
