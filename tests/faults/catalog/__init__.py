"""The faults, in one module per affected component.

A fault is a function of the `SoakRun` and a seeded `random.Random`. It returns once the fault has been reverted.
Its name is its value for `--outages` and `--minor-faults`.
"""
