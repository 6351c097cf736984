"""The JSON of `trimtab report` and of `/api/report`. Amounts of CPU and memory are means over the measured time."""

from msgspec import Struct, field


class ReportQuery(Struct, frozen=True, omit_defaults=True):
    """The serialized names are the console's query parameters."""

    since: str = "30d"
    namespace: str = ""
    group_by: str = ""  # A label key.
    cpu_price: float | None = None  # Per core and hour.
    memory_price: float | None = None  # Per GiB and hour.


class ReportTotals(Struct, frozen=True):
    original_cpu_millicores: int
    actual_cpu_millicores: int
    original_memory_bytes: int
    actual_memory_bytes: int
    saved_core_hours: float  # Negative if Trimtab raised requests, as are the next two.
    saved_gib_hours: float
    saved_cost: float | None  # `None` without a price.
    evictions: int
    resizes: int
    rollbacks: int
    oom_kills_before: int  # In pods that had their original size.
    oom_kills_after: int  # In pods that Trimtab had sized.
    pod_hours_before: float
    pod_hours_after: float


class ReportDay(Struct, frozen=True):
    date: str
    measured_hours: float
    mean_node_count: float = field(name="nodes")
    totals: ReportTotals


class ReportNodes(Struct, frozen=True):
    freed_count: int = field(name="freed")  # Emptied by consolidation, in the whole cluster.
    # The saved requests in nodes of the mean size: the lesser of the figures for CPU and for memory.
    equivalent_count: float = field(name="equivalent")


class PendingChange(Struct, frozen=True):
    """What one kind of setting holds back. A negative amount is a shortfall."""

    code: str
    workload_count: int = field(name="workloads")
    cpu_millicores: int
    memory_bytes: int
    example_workload: str
    example_reason: str


class ResourceForecast(Struct, frozen=True):
    original: int
    current: int
    planned: int
    possible: int


class ReportForecast(Struct, frozen=True):
    """The totals of now, as on the overview."""

    cpu_millicores: ResourceForecast
    memory_bytes: ResourceForecast
    blockers: list[PendingChange]


class SavingsReport(Struct, frozen=True):
    cluster: str
    query: ReportQuery
    start_s: float  # The start of the first UTC day that is included.
    now_s: float
    stale_reason: str | None = field(name="stale")
    measured_hours: float
    totals: ReportTotals
    nodes: ReportNodes
    namespaces: dict[str, ReportTotals]
    groups: dict[str, ReportTotals]  # By the value of `query.group_by`; "" for the workloads without that label.
    days: list[ReportDay]
    forecast: ReportForecast
    notes: list[str]
