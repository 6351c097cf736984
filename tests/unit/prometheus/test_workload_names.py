import pytest

from trimtab.cluster.sizing_groups import mask_run_id


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("import-batch7", "import-batch*"),
        ("backup-x7k2p", "backup-*"),
        ("backup-bcdfg", "backup-*"),
        ("etl-2026-01-31-load", "etl-*-load"),
        ("etl-20260131t1200z", "etl-*"),
        ("build-9fceb02", "build-*"),
        ("task-123e4567-face-12d3-a456-426614174000", "task-*"),
        ("k8s-cleanup", "k8s-cleanup"),
        ("migrate-orders", "migrate-orders"),
    ],
)
def test_run_id_is_masked(name, expected):
    assert mask_run_id(name) == expected
