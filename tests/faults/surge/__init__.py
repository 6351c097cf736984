"""The soak under `--surge`: the evictor is killed at each step of a surge, with its state kept and with it erased."""
