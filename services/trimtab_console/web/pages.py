"""The console's routes and handlers. Each page is also served as JSON under `/api`."""

import math
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
from aiohttp import web
from msgspec import Struct, field

from trimtab.errors import InvalidInputError
from trimtab.stream.time_slice import wait_for_time_slice
from trimtab.units import DAY_S, HOUR_S
from trimtab_console.reports.outage_simulation import ZoneOutageCache
from trimtab_console.reports.overview import build_overview
from trimtab_console.reports.workload_list import search_rows
from trimtab_console.reports.workload_report import build_workload_report
from trimtab_console.store.row_cache import iter_batches
from trimtab_console.store.state import ConsoleState
from trimtab_console.store.workload_lookup import NoSuchResourceError
from trimtab_console.store.workload_rows import (
    ROW_FILTERS,
    SORT_ATTRIBUTES,
    WorkloadRow,
    format_csv_header,
    format_csv_rows,
    select_rows,
)
from trimtab_console.web.charts import build_chart
from trimtab_console.web.report_page import ReportPageHandlers
from trimtab_console.web.responses import API_PREFIX, PageHandler, PageRenderer

T = TypeVar("T")

_ROWS_PER_PAGE = 50
_MAX_SEARCH_LENGTH = 200
_CHART_SPANS_S = {"1h": HOUR_S, "24h": DAY_S, "all": None}
_ASSET_CONTENT_TYPES = {"console.css": "text/css", "icon.svg": "image/svg+xml"}


class WorkloadQuery(Struct, frozen=True, omit_defaults=True):
    search_text: str = field(default="", name="q")
    namespace: str = ""
    filter_name: str = field(default="all", name="only")
    sort_key: str = field(default="namespace", name="sort")
    page_number: int = field(default=1, name="page")

    @classmethod
    def from_request(cls, request: web.Request) -> "WorkloadQuery":
        """Parse the query parameters of `request`. Raise `InvalidInputError` if one is invalid."""
        try:
            query = msgspec.convert({name: text for name, text in request.query.items() if text}, cls, strict=False)
        except msgspec.ValidationError:
            raise InvalidInputError(f"page must be an integer, not {request.query.get('page')!r}") from None
        if query.filter_name not in ROW_FILTERS:
            raise InvalidInputError(f"only must be one of {', '.join(ROW_FILTERS)}, not {query.filter_name!r}")
        if query.sort_key.removeprefix("-") not in SORT_ATTRIBUTES:
            raise InvalidInputError(
                f"sort must be one of {', '.join(SORT_ATTRIBUTES)}, with a leading - for descending order, "
                f"not {query.sort_key!r}"
            )
        if len(query.search_text) > _MAX_SEARCH_LENGTH:
            raise InvalidInputError(f"q has {len(query.search_text)} characters; the maximum is {_MAX_SEARCH_LENGTH}")
        return query

    def format_query_string(self, **changes: Any) -> str:
        """Return this query with `changes` applied, as `?...`, or an empty string if all fields are at default."""
        parameters = msgspec.to_builtins(msgspec.structs.replace(self, **changes))
        return "?" + urlencode(parameters) if parameters else ""


class WorkloadListPage(Struct, frozen=True):
    total_count: int = field(name="total")
    page_number: int = field(name="page")
    page_count: int = field(name="pages")
    workloads: list[WorkloadRow]


class PageHandlers:
    def __init__(self, state: ConsoleState, get_time_s: Callable[[], float], recording_name: str) -> None:
        self._state, self._get_time_s = state, get_time_s
        self._renderer = PageRenderer(state, get_time_s, recording_name)
        self._outages = ZoneOutageCache(state)

    def build_routes(self) -> list[web.RouteDef]:
        page_handlers: dict[str, PageHandler] = {
            "/workloads": self._serve_workload_list,
            "/workloads/{namespace}/{name}": self._serve_workload,
            "/workloads/{namespace}/{kind}/{name}": self._serve_workload,
            "/drill": self._serve_outage,
        }
        handlers: dict[str, PageHandler] = {
            "/": self._serve_overview,
            API_PREFIX + "/overview": self._serve_overview,
            **page_handlers,
            **{API_PREFIX + path: handler for path, handler in page_handlers.items()},
            **ReportPageHandlers(self._state, self._get_time_s, self._renderer).get_handlers(),
            "/workloads.csv": self._export_csv,
            "/workloads.json": self._export_json,
            **{f"/static/{name}": partial(_serve_asset, name) for name in _ASSET_CONTENT_TYPES},
            "/{path:.+}": _raise_not_found,
        }
        return [self._renderer.build_route(path, handler) for path, handler in handlers.items()]

    async def _serve_overview(self, request: web.Request) -> web.Response:
        rows = await self._state.list_rows(self._get_time_s())
        overview = build_overview(self._state, rows, self._get_time_s())
        return self._renderer.render_page(request, "overview.html", overview)

    async def _query_rows(self, query: WorkloadQuery) -> list[WorkloadRow]:
        rows = await self._state.list_rows(self._get_time_s())
        includes_empty = query.filter_name == "no-pods"
        rows = search_rows(self._state, rows, query.search_text, query.namespace, includes_empty=includes_empty)
        return select_rows(rows, query.filter_name, query.sort_key)

    async def _serve_workload_list(self, request: web.Request) -> web.Response:
        query = WorkloadQuery.from_request(request)
        rows = await self._query_rows(query)
        page = WorkloadListPage(len(rows), *_select_page(rows, query.page_number))
        return self._renderer.render_page(request, "workloads.html", page, query=query, filters=ROW_FILTERS)

    async def _export_csv(self, request: web.Request) -> web.Response:
        chunks = [format_csv_header()]
        for batch in iter_batches(await self._query_rows(WorkloadQuery.from_request(request))):
            chunks.append(format_csv_rows(batch))
            await wait_for_time_slice()
        return _set_attachment_name(web.Response(text="".join(chunks), content_type="text/csv"), "workloads.csv")

    async def _export_json(self, request: web.Request) -> web.Response:
        rows = await self._query_rows(WorkloadQuery.from_request(request))
        return _set_attachment_name(self._renderer.render_json({"workloads": rows}), "workloads.json")

    async def _serve_workload(self, request: web.Request) -> web.Response:
        if (span := request.query.get("span", "all")) not in _CHART_SPANS_S:
            raise InvalidInputError(f"span must be one of {', '.join(_CHART_SPANS_S)}, not {span!r}")
        report = build_workload_report(self._state, self._get_time_s(), **request.match_info)
        markers = [(event.time_s, event.title) for event in report.timeline if event.kind in ("action", "oom")]
        chart_builder = partial(build_chart, markers=markers, now_s=report.now_s, span_s=_CHART_SPANS_S[span])
        return self._renderer.render_page(
            request, "workload.html", report, build_chart=chart_builder, span=span, spans=_CHART_SPANS_S
        )

    async def _serve_outage(self, request: web.Request) -> web.Response:
        page = await self._outages.build_page(request.query.get("zone", ""), self._get_time_s())
        page_number, page_count, impacts = _select_page(page.at_risk, WorkloadQuery.from_request(request).page_number)
        # The JSON has every row, unless a page is requested.
        page = msgspec.structs.replace(page, at_risk=impacts) if request.query.get("page") else page
        return self._renderer.render_page(
            request, "outage.html", page, impacts=impacts, page_number=page_number, page_count=page_count
        )


def _select_page(rows: list[T], requested_number: int) -> tuple[int, int, list[T]]:
    """Return the existing page number that is closest to `requested_number`, the page count, and that page's rows."""
    page_count = max(math.ceil(len(rows) / _ROWS_PER_PAGE), 1)
    page_number = min(max(requested_number, 1), page_count)
    return page_number, page_count, rows[(page_number - 1) * _ROWS_PER_PAGE : page_number * _ROWS_PER_PAGE]


async def _serve_asset(file_name: str, _: web.Request) -> web.Response:
    body = (files("trimtab_console") / "static" / file_name).read_bytes()
    content_type = _ASSET_CONTENT_TYPES[file_name]
    return web.Response(body=body, content_type=content_type, headers={"Cache-Control": "max-age=300"})


async def _raise_not_found(_: web.Request) -> web.Response:
    raise NoSuchResourceError("there is no page at this URL")


def _set_attachment_name(response: web.Response, file_name: str) -> web.Response:
    response.headers["Content-Disposition"] = f'attachment; filename="{file_name}"'
    return response
