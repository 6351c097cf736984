"""The result of a forecast, and the minimum requests."""

from typing import NamedTuple

import numpy as np

from trimtab.sizing.table import FloatArray
from trimtab.units import MIB

MIN_REQUESTS = np.array([10, 100 * MIB])  # Per container.


class RequestRange(NamedTuple):
    """Per series, the optimal request of one resource. A request between the bounds is not worth changing."""

    lower: FloatArray
    optimal: FloatArray
    upper: FloatArray
