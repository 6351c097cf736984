"""Building the command line must not import the libraries that only some commands need."""

import subprocess
import sys

SCRIPT = "import sys; from trimtab_cli.main import build_cli; build_cli(); print(*sys.modules)"


def test_cli_imports_no_large_library():
    module_names = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    assert "trimtab_cli.commands.run" in module_names
    assert {"aiohttp", "aiokafka", "asyncio", "numpy", "structlog", "yaml"} & set(module_names) == set()
