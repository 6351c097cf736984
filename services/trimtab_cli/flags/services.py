"""The flags of the watcher and of the admission webhook."""

from pathlib import Path
from typing import Annotated, Any

from trimtab_cli.flags.common import build_option, parse_duration_flag
from trimtab_watcher.options import WatcherOptions


def parse_watcher_flags(
    kubeconfig: Annotated[
        Path | None, build_option("FILE", "By default KUBECONFIG, ~/.kube/config or the pod's own.")
    ] = None,
    context: Annotated[str | None, build_option("NAME", "The kubeconfig's context.")] = None,
    metrics_interval: Annotated[
        str | None,
        build_option("DURATION", "The interval between usage polls.  [default: 15s to 1m, by the cluster's size]"),
    ] = None,
    workload_kind: Annotated[
        list[str] | None,
        build_option("PLURAL.GROUP", "A custom kind that owns pods: rollouts.argoproj.io. May be repeated."),
    ] = None,
) -> WatcherOptions:
    interval_s = parse_duration_flag("--metrics-interval", metrics_interval) if metrics_interval else None
    return WatcherOptions(kubeconfig, context, interval_s, tuple(workload_kind or ()))


def parse_webhook_flags(
    webhook_url: Annotated[
        str | None,
        build_option("https://HOST:PORT", "Serve admission there and register it, for use outside a cluster."),
    ] = None,
    webhook_service: Annotated[str | None, build_option("NAME", "Serve admission behind this Service.")] = None,
    webhook_host: Annotated[
        str | None, build_option("HOST", "The address to bind.  [default: the URL's host; behind a Service, all]")
    ] = None,
    # Not --webhook-port: Kubernetes sets TRIMTAB_WEBHOOK_PORT in every pod beside the Service `trimtab-webhook`.
    webhook_target_port: Annotated[
        int, build_option("PORT", "The targetPort of that Service.", min=1, max=65535)
    ] = 8443,
    webhook_configuration: Annotated[str, build_option("NAME", "Trimtab's MutatingWebhookConfiguration.")] = "trimtab",
    webhook_secret: Annotated[
        str, build_option("NAME", "The Secret for self-issued certificates.")
    ] = "trimtab-webhook",
    webhook_cert_dir: Annotated[
        Path | None, build_option("DIR", "Use the tls.crt and tls.key that cert-manager writes to this directory.")
    ] = None,
) -> Any:
    """Return the `WebhookOptions`, or `None` if neither `webhook_url` nor `webhook_service` is set."""
    if not (webhook_url or webhook_service):
        return None
    from trimtab_admission.options import WebhookOptions

    return WebhookOptions(
        url=webhook_url or None,
        service=webhook_service or None,
        host=webhook_host,
        port=webhook_target_port,
        configuration=webhook_configuration,
        secret=webhook_secret,
        cert_dir=webhook_cert_dir,
    )
