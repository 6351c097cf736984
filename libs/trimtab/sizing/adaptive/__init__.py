"""The default algorithm: forecast usage from hourly and daily history, and change requests with hysteresis.

VPA takes a fixed percentile of one decaying histogram. Here `usage_history` stores hourly CPU order statistics and
daily memory peaks, `cpu_forecast` and `memory_forecast` derive an optimal request and its bounds from them, and
`hysteresis` changes the target only once it has left those bounds. `algorithm` connects these steps. docs/sizing.md
describes the method and its results.
"""

from trimtab.sizing.adaptive.algorithm import Adaptive

__all__ = ["Adaptive"]
