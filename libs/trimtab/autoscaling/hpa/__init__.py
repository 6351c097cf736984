"""Applies an `HpaPlan` to a running workload without causing a scaling storm.

`workload` reads the HPA and the bounds from the view, `stepping` is the state machine, and `description` has the texts.
"""
