"""Usage files, and the recommendations that the Vertical Pod Autoscaler's own code computes for them."""

import json
from pathlib import Path

from trimtab.kube.conversion import convert_dict

VECTORS_DIRECTORY = Path(__file__).parents[1] / "data" / "vpa-vectors"
CASES = sorted(path.name.removesuffix(".csv.gz") for path in VECTORS_DIRECTORY.glob("*.csv.gz"))
CHECKPOINT_PATH = VECTORS_DIRECTORY / "checkpoint" / "checkpoint.json"


def load_expected(case):
    return json.loads((VECTORS_DIRECTORY / f"{case}.expected.json").read_text())


def load_expected_stages(case):
    """Return the expected recommendations of `case` at each recorded time, in order."""
    expected = load_expected(case)
    return [*expected["snapshots"], expected["final"]]


def load_checkpoint():
    return convert_dict(json.loads(CHECKPOINT_PATH.read_text()))


def build_estimate_json(target, lower, upper):
    """Return an estimate in the format of the expected files. Each argument is (millicores, bytes)."""
    amounts_by_name = {"target": target, "lowerBound": lower, "upperBound": upper}
    return {
        name: {"cpu_millicores": int(cpu), "memory_bytes": int(memory)}
        for name, (cpu, memory) in amounts_by_name.items()
    }
