"""`trimtab explain`: reports why Trimtab did or did not act on a workload."""

from typing import Annotated

import typer

from trimtab.errors import InvalidInputError
from trimtab.stream.kafka.options import KafkaOptions
from trimtab_cli.flags.common import OUTPUT_OPTION, OutputFormat, add_flag_groups, build_option
from trimtab_cli.flags.kafka import parse_kafka_flags
from trimtab_cli.flags.settings import validate_cluster_name
from trimtab_cli.workload_name import WorkloadName

DEFAULT_CONSOLE_URL = "http://127.0.0.1:8080"


@add_flag_groups(kafka_options=parse_kafka_flags)
def execute_command(
    workload: Annotated[
        str,
        typer.Argument(help="NAMESPACE/NAME or NAMESPACE/KIND/NAME; with -n, NAME or KIND/NAME. A pod name works too."),
    ],
    *,
    namespace: Annotated[str | None, build_option("NAME", "The workload's namespace.", "--namespace", "-n")] = None,
    output: Annotated[OutputFormat, OUTPUT_OPTION] = OutputFormat.TABLE,
    server: Annotated[str | None, build_option("URL", f"Query this console.  [default: {DEFAULT_CONSOLE_URL}]")] = None,
    recording: Annotated[str | None, build_option("FILE", "Replay this recording, or - for standard input.")] = None,
    cluster: Annotated[str, build_option("NAME", "With --kafka, which cluster's records to read.")] = "default",
    kafka_options: KafkaOptions | None,
) -> None:
    """Explain why Trimtab resized or moved a workload's pods, or why it did not."""
    import msgspec

    from trimtab_cli.explain import sources

    workload_name = WorkloadName.from_argument(workload, namespace)
    if server and recording:
        raise InvalidInputError("give --server or --recording, not both")
    # Kafka has the lowest precedence, since TRIMTAB_KAFKA is set wherever the services run.
    if recording:
        report = sources.replay_console(recording).build_report(*workload_name)
    elif kafka_options and not server:
        report = sources.read_console(kafka_options, validate_cluster_name(cluster)).build_report(*workload_name)
    else:
        from trimtab_cli.explain.client import fetch_report

        report = fetch_report(server or DEFAULT_CONSOLE_URL, *workload_name)
    if output is OutputFormat.JSON:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        from trimtab_cli.explain.terminal import print_report

        print_report(report)
