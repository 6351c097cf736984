"""Trimtab installed outside the checkout. It reuses this environment's dependencies, to avoid a download."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.harness.processes import ChildProcess, build_clean_environment, fetch_url, reserve_port
from tests.harness.programs import MissingProgramError, ensure_program
from tests.harness.waiting import wait_until

ROOT = Path(__file__).parents[2]
RECORDING_PATH = ROOT / "tests/replay/recordings/skewed-zones-v1.jsonl.gz"
SOURCE_DIRECTORIES = (ROOT / "libs", ROOT / "services")
IGNORE_BUILD_ARTIFACTS = shutil.ignore_patterns("__pycache__", "*.egg-info")


def run_command(*command, cwd, env=None):
    environment = build_clean_environment() | (env or {})
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def list_package_files(directory):
    paths = (path for path in directory.glob("trimtab*/**/*") if path.is_file())
    return {str(path.relative_to(directory)) for path in paths if not re.search(r"__pycache__|-info/", str(path))}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A Git repository with one commit of the working tree's package sources."""
    if not shutil.which("git"):
        raise MissingProgramError("no git on PATH")
    repository_directory = tmp_path_factory.mktemp("repository")
    for directory in SOURCE_DIRECTORIES:
        shutil.copytree(directory, repository_directory / directory.name, ignore=IGNORE_BUILD_ARTIFACTS)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository_directory)
    git_environment = {"GIT_CONFIG_GLOBAL": os.devnull}
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit --message=Copy"):
        run_command("git", *command.split(), cwd=repository_directory, env=git_environment)
    return repository_directory


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def venv_directory(request, repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    venv.create(directory, symlinks=True)
    [site_packages] = directory.glob("lib/*/site-packages")
    # A directory named here is searched, but its own .pth files, which point to the checkout, are not read.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    source = f"git+file://{repository}"
    if request.param == "wheel":
        run_command(sys.executable, "-m", "build", "--no-isolation", f"--outdir={directory}", repository, cwd=directory)
        [source] = directory.glob("*.whl")
    flags = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run_command(directory / "bin/python", "-m", "pip", "install", *flags, source, cwd=directory)
    return directory


def test_installation_has_all_files_and_excludes_checkout(venv_directory):
    [site_packages] = venv_directory.glob("lib/*/site-packages")
    assert list_package_files(site_packages) == set().union(*map(list_package_files, SOURCE_DIRECTORIES))
    search_path = json.loads(
        run_command("bin/python", "-c", "import json, sys; print(json.dumps(sys.path))", cwd=venv_directory)
    )
    assert not set(search_path) & set(map(str, SOURCE_DIRECTORIES))


def test_kubectl_plugin_runs_replay_and_completion(venv_directory):
    def run_kubectl(*arguments):
        return run_command(
            ensure_program("kubectl"), *arguments, cwd=venv_directory, env={"PATH": str(venv_directory / "bin")}
        )

    assert json.loads(run_kubectl("trimtab", "replay", RECORDING_PATH, "-o", "json"))["violations"]
    assert "--policy" in run_kubectl("__complete", "trimtab", "plan", "--po").splitlines()


def test_console_serves_templates_and_static_files(venv_directory):
    url = f"http://127.0.0.1:{reserve_port()}"
    command = [
        venv_directory / "bin/trimtab",
        "run",
        f"--recording={RECORDING_PATH}",
        f"--listen={url.removeprefix('http://')}",
    ]
    process = ChildProcess("run", command, venv_directory, readiness_probe=lambda: fetch_url(f"{url}/readyz"))
    try:
        process.start()
        wait_until(lambda: "/Deployment/web" in fetch_url(f"{url}/workloads", 30))
        assets = re.findall(r'"(/static/[^"]+)"', fetch_url(url, 30))
        assert assets
        assert all(fetch_url(url + path, 30) for path in assets)
    finally:
        exit_code = process.stop()
    assert exit_code == 0


def test_imports_are_declared_dependencies():
    """The other tests reuse the development environment, which would hide an import of a development tool."""

    def normalize_name(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    declared_dependencies = set(
        map(normalize_name, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    )
    imported_modules = set()
    for path in (path for directory in SOURCE_DIRECTORIES for path in directory.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported_modules.update(name.partition(".")[0] for name in names)
    distributions_by_module = packages_distributions()
    third_party_modules = {
        name for name in imported_modules - sys.stdlib_module_names if not name.startswith("trimtab")
    }
    assert {
        name
        for name in third_party_modules
        if declared_dependencies.isdisjoint(map(normalize_name, distributions_by_module[name]))
    } == set()
