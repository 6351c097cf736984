"""Writes the generated files: `make generate`. A test fails while one is out of date."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.harness.processes import build_clean_environment
from tests.harness.programs import ensure_program
from trimtab.analysis.usage_files import csv_table
from trimtab.analysis.usage_files import reader as usage
from trimtab.descheduling.policy_file import MAX_POLICY_BYTES
from trimtab.files import reader, safe_yaml
from trimtab.kube import dump
from trimtab.stream.recording import MAX_RECORDING_BYTES
from trimtab.units import format_rounded_memory
from trimtab_cli.main import build_cli

ROOT = Path(__file__).parents[1]
CHART_DIRECTORY = ROOT / "deploy/helm/trimtab"
MANIFEST_HEADER = """\
# Generated from the Helm chart's defaults by `make generate`. Set the image, then:
#   kubectl apply --filename deploy/helm/trimtab/crds --filename deploy/trimtab.yaml
# The CRDs stand apart so that `kubectl delete` on this file cannot take your VPA objects with it.
apiVersion: v1
kind: Namespace
metadata:
  name: trimtab
  labels:
    pod-security.kubernetes.io/enforce: restricted
"""
SETTINGS_HEADER = """\
# Settings

<!-- Generated from the command line's own options by `make generate`. -->

Each flag also reads an environment variable: `--dry-run` reads `TRIMTAB_DRY_RUN`. The flag takes precedence. For a flag
that may be repeated, the variable has one value per line. Durations are written `30s`, `1h30m` or `14d`.
In the Helm chart, flags go under `settings`; see [Deploying](deploying.md).

Every command also runs as `kubectl trimtab`. `trimtab --install-completion` sets up your shell, and kubectl's own
completion needs no setup. Colour and progress bars appear on a terminal only, and `NO_COLOR` turns colour off.

## Exit codes

| Exit code | Meaning |
|---|---|
| 0 | Success, or a service stopped by Ctrl-C or SIGTERM |
| 1 | `plan --check` failed, or `restore` left a pod unrestored or released; from any other command, a bug |
| 2 | Invalid input, missing permissions, or an unreachable server. One line names the cause |
| 130, 141 | Interrupted, or standard output was closed |

## Files

Each may be gzip, and UTF-8 or UTF-16. These limits apply after decompression:

| File | Limit |
|---|---|
| A dump: JSON or YAML; a list, several documents or several files | {dump} each; 150,000 large pods come to about 3Gi |
| Objects in a dump | {objects:,} a file, and {object_values:,} values in each; a pod has about 500 |
| A usage file | {usage} and {lines:,} lines, with {row} a row |
| Containers in a usage file | {series:,} counted per workload, and {instances:,} counted per pod |
| A recording | {recording} |
| A policy | {policy} and {object_values:,} values |
| Any YAML among these | {depth} levels, and {aliased} MB added by aliases |
| Any gzip file that decompresses to over {expansion_threshold} | {ratio} times its compressed size, and \
{density} values per compressed byte |

In JSON and in gzip files, each `,`, `{{`, `[` and line break counts as a value.
"""
_HELP_DEFAULT_PATTERN = re.compile(r"\s*\[default: (.*)\]$")


def render_manifest() -> str:
    command = [ensure_program("helm"), "template", "trimtab", str(CHART_DIRECTORY), "--namespace=trimtab"]
    return MANIFEST_HEADER + subprocess.check_output(command, env=build_clean_environment(), text=True)


def render_chart_crds() -> str:
    """Return the content of crds/ as one file, since templates cannot read a directory that `.helmignore` lists."""
    documents = [path.read_text() for path in sorted((CHART_DIRECTORY / "crds").iterdir())]
    return "# Generated from crds/ by `make generate`.\n" + "---\n".join(documents)


def render_settings_reference() -> str:
    lines = [SETTINGS_HEADER.format(**_collect_file_limits())]
    command_by_row: dict[str, str] = {}
    for name, command in build_cli().commands.items():
        lines += [f"## trimtab {name}\n", _escape_cell(command.help.partition("\n\n")[0]) + "\n"]
        rows, shared_flags = [], dict[str, list[str]]()
        for parameter, row in _render_flag_rows(command):
            if (first_command := command_by_row.setdefault(row, name)) == name:
                rows.append(row)
            else:
                shared_flags.setdefault(first_command, []).append(f"`{parameter}`")
        if rows:
            lines += ["| Flag | Default | Meaning |", "|---|---|---|", *rows, ""]
        lines += [
            f"As for [`{first_command}`](#trimtab-{first_command}): {', '.join(flags)}.\n"
            for first_command, flags in shared_flags.items()
        ]
    return "\n".join(lines)


def _collect_file_limits() -> dict[str, object]:
    sizes = {
        "dump": dump.MAX_DUMP_BYTES,
        "usage": usage.MAX_USAGE_FILE_BYTES,
        "row": csv_table.MAX_ROW_BYTES,
        "recording": MAX_RECORDING_BYTES,
        "policy": MAX_POLICY_BYTES,
        "expansion_threshold": reader.EXPANSION_CHECK_THRESHOLD_BYTES,
    }
    return {name: format_rounded_memory(size) for name, size in sizes.items()} | {
        "lines": csv_table.MAX_LINE_COUNT,
        "objects": dump.MAX_OBJECTS,
        "object_values": reader.MAX_OBJECT_VALUES,
        "series": usage.MAX_SERIES,
        "instances": usage.MAX_INSTANCES,
        "density": reader.MAX_VALUES_PER_COMPRESSED_BYTE,
        "depth": safe_yaml.MAX_DEPTH,
        "aliased": safe_yaml.MAX_ALIASED_BYTES // 10**6,
        "ratio": reader.MAX_COMPRESSION_RATIO,
    }


def _render_flag_rows(command: Any) -> Iterator[tuple[str, str]]:
    for parameter in command.params:
        if parameter.hidden:
            continue
        help_text, default = parameter.help or "", parameter.default
        if match := _HELP_DEFAULT_PATTERN.search(help_text):
            help_text, default = help_text[: match.start()], match[1]
        usage, _ = parameter.get_help_record(command.context_class(command))
        name = max(parameter.opts, key=len)
        if parameter.param_type_name == "argument":
            name = usage = usage.split()[0].upper()
        default_text = "" if default is None or default is False else str(default)
        yield name, f"| `{_escape_cell(usage)}` | {_escape_cell(default_text)} | {_escape_cell(help_text)} |"


def _escape_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


GENERATED_FILES = {
    "deploy/helm/trimtab/files/crds.yaml": render_chart_crds,
    "deploy/trimtab.yaml": render_manifest,
    "docs/settings.md": render_settings_reference,
}

if __name__ == "__main__":
    for path, render_content in GENERATED_FILES.items():
        (ROOT / path).write_text(render_content())
