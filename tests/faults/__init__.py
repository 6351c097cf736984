"""A seeded fault injection harness: `python -m tests.faults --help`.

`churn` generates work for Trimtab on a real control plane, while `soak` injects the faults of `catalog` into Trimtab
and its dependencies. `invariant_checker` checks the API server's watch and audit log, and `snapshot_checker` the store.
"""
