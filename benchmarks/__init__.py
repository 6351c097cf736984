"""Benchmarks of Trimtab's CPU time, latency and memory. Run `python -m benchmarks --help`."""
