import asyncio
import json
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support import api_builders
from tests.support.cli_runner import run_cli_in_process
from tests.support.console_fixture import (
    ConsoleFixture,
    build_action,
    build_gate_status,
    build_move,
    build_recommendation,
    build_spread_deployment,
    build_violation,
)
from trimtab.api.refusals import Refusal
from trimtab.units import MIB


@pytest.fixture
def console():
    console = ConsoleFixture(
        *api_builders.build_nodes(),
        *build_spread_deployment("a1 a1 a2 b1 b1 b2"),
        build_recommendation(),
        build_violation(moves=(build_move(),)),
        rebalance=True,
    )
    console.send_samples([100, 300], 200 * MIB)
    console.send_records(build_action("refused", code="pdb", detail="PDB web allows no disruption now"))
    console.send_records(build_gate_status(move=Refusal("pdb", "PDB web allows no disruption now")))
    return console


@pytest.fixture
async def client(console):
    async with console.create_client() as client:
        yield client


@pytest.fixture
def explain_runner(client, monkeypatch):
    """A coroutine function that runs `trimtab explain` with the test's console as the default server."""
    monkeypatch.setattr("trimtab_cli.commands.explain.DEFAULT_CONSOLE_URL", str(client.make_url("/")))
    return lambda *arguments: asyncio.to_thread(run_cli_in_process, "explain", *arguments)


async def test_explain_prints_report_from_local_console(explain_runner):
    exit_code, stdout, stderr = await explain_runner("shop/web")
    output = " ".join(stdout.split())
    assert (exit_code, stderr) == (0, "")
    assert "Size Not resized: it has no update mode" in output
    assert "Spread Skewed: 1 move is due, but blocked" in output
    assert "app CPU 200m 1 core 250m" in output
    assert "Blocked the eviction of web-0 (pdb) Blocked because: PDB web allows no disruption now." in output


@pytest.mark.parametrize(
    "name", ["shop/web", "shop/deploy/web", "web -n shop", "deploy/web -n shop", "shop/web -n shop", "shop/web-3"]
)
async def test_json_output_matches_api_for_every_name_form(explain_runner, client, name):
    result = await explain_runner(*name.split(), "-o", "json", "--server", f"127.0.0.1:{client.port}")
    assert json.loads(result.stdout) == await (await client.get("/api/workloads/shop/Deployment/web")).json()


async def test_output_escapes_markup_and_control_characters(console, explain_runner):
    console.send_records(build_action("refused", "web-1", detail="[red]x[/red] \x1b[2J"))
    stdout = (await explain_runner("shop/web")).stdout
    assert "[red]x[/red]" in stdout
    assert "\x1b" not in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("web", "is not NAMESPACE/WORKLOAD"),
        ("shop/..", "is not NAMESPACE/WORKLOAD"),
        ("shop/wbe", "did you mean shop/deployment/web?"),
        ("shpo/web", "no workload in namespace shpo"),
        ("shop/web --server ftp://127.0.0.1", "--server must be a URL"),
        ("shop/web --recording missing.jsonl", "missing.jsonl"),
        ("shop/web --recording x --server y", "not both"),
    ],
)
async def test_invalid_input_prints_one_line_error(explain_runner, arguments, expected_error):
    exit_code, stdout, stderr = await explain_runner(*arguments.split())
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1)
    assert expected_error in stderr


def test_connection_error_suggests_starting_console():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        exit_code, _, stderr = run_cli_in_process(
            "explain", "shop/web", f"--server=127.0.0.1:{unused_socket.getsockname()[1]}"
        )
    assert exit_code == 2
    assert "Connection refused); start `trimtab run`" in stderr


async def test_non_console_server_is_detected(explain_runner):
    async with TestServer(web.Application(), host="127.0.0.1") as other_server:
        exit_code, _, stderr = await explain_runner("shop/web", f"--server={other_server.make_url('/')}")
    assert exit_code == 2
    assert "is not a Trimtab console (HTTP 404)" in stderr
