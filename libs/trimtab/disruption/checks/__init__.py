"""The gate's checks, one per module. `GATE_CHECKS` in `disruption/gate.py` lists them in order."""
