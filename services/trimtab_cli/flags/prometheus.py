"""The Prometheus connection flags, shared by `recommend` and `run`."""

import base64
import os
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, urlsplit

from trimtab.errors import InvalidInputError
from trimtab.files.reader import read_secret
from trimtab.prometheus.source import PrometheusSource, parse_header, parse_selector
from trimtab.units import DAY_S, HOUR_S
from trimtab_cli.flags.common import build_option, parse_duration_flag

_AWS_REGION_PATTERN = re.compile(r"[a-z]+(-[a-z]+)+-[0-9]+")
_AWS_HOST_PATTERN = re.compile(rf"aps-workspaces(?:-fips)?\.({_AWS_REGION_PATTERN.pattern})\.(amazonaws\.com|api\.aws)")


def parse_prometheus_flags(
    prometheus: Annotated[str | None, build_option("URL", "Read the usage history from this Prometheus.")] = None,
    prometheus_selector: Annotated[
        str, build_option("LABELS", "Label matchers for a shared server, such as cluster=prod.")
    ] = "",
    prometheus_history: Annotated[str, build_option("DURATION", "How far back to read.")] = "14d",
    prometheus_step: Annotated[str, build_option("DURATION", "The time between samples.")] = "5m",
    prometheus_token_file: Annotated[
        Path | None, build_option("FILE", "A bearer token; or set TRIMTAB_PROMETHEUS_TOKEN.")
    ] = None,
    prometheus_username: Annotated[str | None, build_option("NAME", "The basic authentication user name.")] = None,
    prometheus_password_file: Annotated[
        Path | None, build_option("FILE", "The basic authentication password; or set TRIMTAB_PROMETHEUS_PASSWORD.")
    ] = None,
    prometheus_ca_file: Annotated[
        Path | None, build_option("FILE", "The CA that signed the server's certificate.")
    ] = None,
    prometheus_header: Annotated[
        list[str] | None, build_option("NAME=VALUE", "An extra header. May be repeated.")
    ] = None,
    prometheus_aws_region: Annotated[
        str | None, build_option("REGION", "Sign requests with SigV4, for Amazon Managed Service for Prometheus.")
    ] = None,
) -> PrometheusSource | None:
    if not prometheus:
        return None
    history_s = parse_duration_flag("--prometheus-history", prometheus_history)
    step_s = parse_duration_flag("--prometheus-step", prometheus_step)
    if not (15 <= step_s <= HOUR_S and step_s <= history_s <= 366 * DAY_S):
        raise InvalidInputError(
            f"--prometheus-step must be 15s to 1h, and --prometheus-history one step to 366d; "
            f"got {prometheus_step} and {prometheus_history}"
        )
    authorization_headers = _build_authorization_headers(prometheus, prometheus_username, prometheus_password_file)
    headers = dict(map(parse_header, [*authorization_headers, *(prometheus_header or ())]))
    selector = parse_selector(prometheus_selector)
    has_credentials = bool(prometheus_token_file) or "authorization" in map(str.lower, headers)
    aws_region = _resolve_aws_region(prometheus, prometheus_aws_region, has_credentials)
    return PrometheusSource(
        prometheus, prometheus_token_file, headers, prometheus_ca_file, selector, history_s, int(step_s), aws_region
    )


def _resolve_aws_region(url: str, region: str | None, has_credentials: bool) -> str | None:
    """Return `region`, or else the region in the `url` of an AWS workspace, which accepts only signed requests."""
    if not region:
        match = _AWS_HOST_PATTERN.fullmatch(urlsplit(url).hostname or "")
        return match[1] if match and not has_credentials else None
    if not _AWS_REGION_PATTERN.fullmatch(region):
        raise InvalidInputError(f"--prometheus-aws-region must be a region such as eu-west-1, not {region!r}")
    if has_credentials:
        raise InvalidInputError(
            "--prometheus-aws-region cannot be combined with a token, a user name or an Authorization header"
        )
    return region


def _build_authorization_headers(url: str, username: str | None, password_file: Path | None) -> list[str]:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InvalidInputError("--prometheus must be a URL such as http://localhost:9090")
    if username := username or unquote(parts.username or ""):
        password = read_secret(password_file) if password_file else os.environ.get("TRIMTAB_PROMETHEUS_PASSWORD")
        credentials = f"{username}:{password or unquote(parts.password or '')}"
        return [f"Authorization: Basic {base64.b64encode(credentials.encode()).decode()}"]
    token = os.environ.get("TRIMTAB_PROMETHEUS_TOKEN")
    return [f"Authorization: Bearer {token}"] if token else []
