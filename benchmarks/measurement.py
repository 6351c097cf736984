"""The options of a benchmark, and a measurement with its target."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class BenchmarkOptions:
    scale: float = 1.0
    descheduler: Path | None = None
    traces: Path | None = None
    default_update_mode: str = ""

    def scale_count(self, count, minimum=1):
        return max(minimum, round(count * self.scale))


@dataclass(frozen=True)
class Measurement:
    name: str
    value: float
    unit: str
    maximum: float | None = None
    minimum: float | None = None
    note: str = ""

    @property
    def is_off_target(self):
        is_too_high = self.maximum is not None and self.value > self.maximum
        return is_too_high or (self.minimum is not None and self.value < self.minimum)

    def __str__(self):
        bounds = (("<=", self.maximum), (">=", self.minimum))
        target = " ".join(f"{operator} {format_number(bound)}" for operator, bound in bounds if bound is not None)
        status = target and ("MISSED" if self.is_off_target else "ok")
        value = format_number(self.value)
        return f"  {self.name:<52}{value:>10} {self.unit:<12}{target:<11}{status:<7}{self.note}".rstrip()


def format_number(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
