"""The docs' shell commands and YAML, run in order in a scratch directory against a real control plane."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, get_trimtab_arguments, list_code_blocks, list_command_lines, split_commands
from tests.harness import objects, staging
from tests.harness.cases import CASES
from tests.harness.processes import ChildProcess, build_clean_environment, reserve_port
from tests.harness.product import TRIMTAB_EXECUTABLE
from tests.harness.programs import ensure_program
from tests.support.cluster_operations import install_crds
from trimtab_cli.main import build_cli

# These need Docker, the network, a real kubelet or a user-specific address, or they would run these tests again.
# `explain` and `report` with no source need a running console, and `helm uninstall` needs a release.
UNRUNNABLE_PATTERN = re.compile(
    r"^(docker|make|sudo|git|cd|pip|pipx|uv|python3?|pytest|source|\.|export)\s|bin/(pip|python|pytest)\s|^[A-Z_]+="
    r"|port-forward|--prometheus |--kafka |--webhook-url |^helm uninstall |^trimtab (explain|report)(?!.*--recording)"
)
LONG_RUNNING_PATTERN = re.compile(r"trimtab (run(?!.*--once)|record|replay.*--serve)")
COMMAND_LINES = [(page, line) for page in PAGES for line in list_command_lines(page)]


def parametrize_snippets(snippets):
    return pytest.mark.parametrize(
        "text", [pytest.param(text, id=f"{page.name}: {text[:50]}") for page, text in snippets]
    )


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory with the files that the documented commands assume."""
    path = tmp_path_factory.mktemp("docs")
    for name in ("deploy", "examples"):
        (path / name).symlink_to(ROOT / name)
    (path / ".venv").symlink_to(Path(TRIMTAB_EXECUTABLE).parents[1])
    for name in ("policy.yaml", "other.yaml", "descheduler-policy.yaml"):
        (path / name).write_text(json.dumps(objects.build_descheduler_policy()))
    rows = (f"{1767900000 + hour * 3600},shop/web,0.{hour % 9 + 1},{200 + hour % 7}Mi\n" for hour in range(10 * 24))
    (path / "usage.csv").write_text("time,workload,cpu_cores,memory_bytes\n" + "".join(rows))
    return path


@pytest.fixture(scope="module")
def environment(module_cluster, working_directory):
    cluster = module_cluster
    staging.create_cases(cluster, CASES["a"])
    cluster.api.create(
        objects.build_namespace("trimtab"),
        objects.build_namespace("shop"),
        objects.build_deployment(replicas=0),
        objects.build_deployment("checkout", "shop", replicas=0),
    )
    install_crds(cluster)
    program_directories = [
        str(Path(executable).parent)
        for executable in (TRIMTAB_EXECUTABLE, ensure_program("kubectl"), ensure_program("helm"))
    ]
    return {
        "PATH": os.pathsep.join([*program_directories, os.environ["PATH"]]),
        "HOME": str(working_directory),
        "XDG_STATE_HOME": str(working_directory),
        "KUBECONFIG": str(cluster.kubeconfig),
        "TRIMTAB_LISTEN": f"127.0.0.1:{reserve_port()}",
        "IMAGE": "trimtab",
    }


@pytest.fixture
def shell(working_directory, environment):
    def run_line(line, stdin=""):
        command, variables = ["bash", "-o", "pipefail", "-c", line], build_clean_environment() | environment
        result = subprocess.run(
            command, input=stdin, cwd=working_directory, env=variables, capture_output=True, text=True
        )
        assert result.returncode == 0 or ("--check" in line and result.returncode == 1), result.stderr
        assert "Traceback" not in result.stderr

    return run_line


@parametrize_snippets((page, line) for page, line in COMMAND_LINES if not UNRUNNABLE_PATTERN.search(line))
def test_command_runs(text, shell, working_directory, environment):
    if LONG_RUNNING_PATTERN.search(text):
        command = ["bash", "-c", f"exec {text}"]
        process = ChildProcess("docs", command, working_directory, env=environment)
        process.log_path.unlink(missing_ok=True)
        process.readiness_probe = lambda: '"ready"' in process.log or "The console is at" in process.log
        try:
            os.kill(process.start().pid, signal.SIGINT)
            assert process.wait() == 0, process.read_log_tail()
        finally:
            process.kill()
        shell("kubectl delete leases --all --namespace trimtab")  # The chart, which a later page installs, owns them.
    elif re.match(r"kubectl.* delete ", text):
        shell(f"{text} --ignore-not-found")
    elif re.match(r"helm (install|upgrade)|kubectl apply", text):
        # A real install would register a webhook that no pod here serves, which would slow every later command.
        shell(f"{text} --dry-run=server")
    else:
        shell(text)


@parametrize_snippets(
    (page, line)
    for page, line in COMMAND_LINES
    if UNRUNNABLE_PATTERN.search(line) and re.search(r"(^|[ /])trimtab [a-z]", line)
)
def test_unrunnable_command_parses(text):
    for name, *arguments in filter(None, map(get_trimtab_arguments, split_commands(text))):
        build_cli().commands[name].make_context(name, arguments)


@parametrize_snippets((page, block) for page in PAGES for block in list_code_blocks(page, "yaml"))
def test_yaml_block_is_valid_object_policy_or_values(text, shell):
    if "DeschedulerPolicy" in text:
        shell("trimtab plan --policy -", text)
    elif "apiVersion" in text:
        shell("kubectl apply --dry-run=server --filename -", text)
    else:
        shell("helm template trimtab deploy/helm/trimtab --values -", text)
