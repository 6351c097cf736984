"""`trimtab restore`: pause Trimtab and revert its resizes."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab.errors import InvalidInputError
from trimtab.settings import Settings
from trimtab_cli.flags.common import build_option, parse_duration_flag
from trimtab_cli.flags.settings import SETTINGS_HELP, SchedulerFlag, validate_schedulers


def execute_command(
    workload: Annotated[
        str | None,
        typer.Argument(help="NAME, KIND/NAME, NAMESPACE/NAME or NAMESPACE/KIND/NAME. By default, the whole namespace."),
    ] = None,
    *,
    namespace: Annotated[
        str | None, build_option("NAME", "By default, the namespace of the kubeconfig's context.", "--namespace", "-n")
    ] = None,
    all_namespaces: Annotated[bool, build_option(None, "Restore the whole cluster.", "--all-namespaces", "-A")] = False,
    dry_run: Annotated[bool, build_option(None, "Show what would be done, and write nothing.", "--dry-run")] = False,
    evict: Annotated[
        bool, build_option(None, "Replace the pods that need a restart, through the gate.", "--evict")
    ] = False,
    surges_only: Annotated[
        bool, build_option(None, "Only end the surges in progress; pause and resize nothing.", "--surges-only")
    ] = False,
    timeout: Annotated[
        str, build_option("DURATION", "When to stop evicting, or waiting to end a surge, and report.")
    ] = "30m",
    min_replicas: Annotated[
        int, build_option("NUMBER", SETTINGS_HELP["min_replicas"], min=0)
    ] = Settings().min_replicas,
    scheduler: SchedulerFlag = None,
    own_namespace: Annotated[
        str | None,
        build_option("NAME", "With -A, the namespace that Trimtab is installed in. By default it is detected."),
    ] = None,
    kubeconfig: Annotated[Path | None, build_option("FILE", "By default $KUBECONFIG, then ~/.kube/config.")] = None,
    context: Annotated[str | None, build_option("NAME", "The kubeconfig's context to use.")] = None,
    workload_kind: Annotated[
        list[str] | None, build_option("PLURAL.GROUP", "A custom kind that owns pods, to read from the live cluster.")
    ] = None,
) -> None:
    """Pause a workload, a namespace or the cluster, and return its running pods to their original sizes."""
    if all_namespaces and (workload is not None or namespace is not None):
        raise InvalidInputError("--all-namespaces cannot be combined with WORKLOAD or --namespace")
    if surges_only and evict:
        raise InvalidInputError("--surges-only cannot be combined with --evict")
    timeout_s = parse_duration_flag("--timeout", timeout, min_s=1)

    import asyncio

    from trimtab.telemetry import configure_logging
    from trimtab_cli.restore.run import RestoreOptions, run_restore

    configure_logging("error")
    options = RestoreOptions(
        workload=workload,
        namespace=namespace,
        all_namespaces=all_namespaces,
        dry_run=dry_run,
        evict=evict,
        surges_only=surges_only,
        timeout_s=timeout_s,
        min_replicas=min_replicas,
        schedulers=validate_schedulers(scheduler),
        own_namespace=own_namespace,
        workload_kinds=workload_kind or (),
    )
    raise typer.Exit(asyncio.run(run_restore(options, kubeconfig, context)))
