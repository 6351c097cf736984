"""What all responses of the console share: security headers, template rendering and error handling."""

import ipaddress
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined

from trimtab.api.codec import get_serialized_fields
from trimtab.api.objects import ResourceName
from trimtab.errors import InvalidInputError
from trimtab.units import format_duration
from trimtab_console import formatters
from trimtab_console.reports.cluster_health import list_notices
from trimtab_console.store.state import ConsoleState
from trimtab_console.store.workload_lookup import NoSuchResourceError

PageHandler = Callable[[web.Request], Awaitable[web.Response]]

API_PREFIX = "/api"
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class PageRenderer:
    def __init__(self, state: ConsoleState, get_time_s: Callable[[], float], recording_name: str) -> None:
        self._state, self._get_time_s = state, get_time_s
        self._templates = Environment(
            loader=PackageLoader("trimtab_console"),
            autoescape=True,
            undefined=StrictUndefined,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals["recording_name"] = recording_name
        self._templates.filters |= {
            "format_age": formatters.format_age,
            "format_amount": _format_amount_filter,
            "format_count": formatters.format_count,
            "format_duration": format_duration,
            "format_domains": formatters.format_domains,
            "format_resource": {"cpu": "CPU", "memory": "Memory"}.get,
            "format_sentence": formatters.format_sentence,
            "format_violation": formatters.format_violation,
            "format_time": formatters.format_time,
            "format_workload_url": _format_workload_url,
        }

    def render_page(
        self, request: web.Request, template_name: str, page: msgspec.Struct, **variables: Any
    ) -> web.Response:
        """Return `page` as JSON for a request under `/api`, else as HTML rendered with the extra `variables`."""
        if _is_json_request(request):
            return self.render_json(get_serialized_fields(page))
        path_and_query = request.rel_url.raw_path_qs
        return self._render_template(
            template_name,
            page=page,
            json_url=API_PREFIX + ("/overview" if request.path == "/" else path_and_query),
            **variables,
        )

    def render_json(self, fields: dict[str, Any]) -> web.Response:
        """Return `fields` with the cluster's state, which HTML pages show in their header."""
        now_s = self._get_time_s()
        stale_reason, notices = self._state.view.get_stale_reason(now_s), list_notices(self._state, now_s)
        return build_json_response({"now_s": now_s, "stale": stale_reason, "notices": notices} | fields)

    def build_route(self, path: str, handler: PageHandler) -> web.RouteDef:
        """Return a GET route that wraps `handler` with the host check, error pages and security headers."""

        async def handle_request(request: web.Request) -> web.Response:
            if _is_dns_rebinding(request):
                response = web.Response(status=403, text="On loopback, open the console as localhost or by address.\n")
            else:
                try:
                    response = await handler(request)
                except InvalidInputError as error:
                    response = self._render_error(request, error)
            response.headers.update(_SECURITY_HEADERS)
            response.headers.setdefault("Cache-Control", "no-store")
            return response

        return web.get(path, handle_request)

    def _render_error(self, request: web.Request, error: InvalidInputError) -> web.Response:
        status, title = (404, "Not found") if isinstance(error, NoSuchResourceError) else (400, "Bad request")
        if _is_json_request(request):
            response = build_json_response({"error": str(error)})
        else:
            response = self._render_template("error.html", title=title, message=str(error), section="", json_url="")
        response.set_status(status)
        return response

    def _render_template(self, template_name: str, **variables: Any) -> web.Response:
        now_s = self._get_time_s()
        text = self._templates.get_template(template_name).render(
            now_s=now_s,
            stale_reason=self._state.view.get_stale_reason(now_s),
            notices=list_notices(self._state, now_s),
            settings=self._state.settings,
            **variables,
        )
        return web.Response(text=text, content_type="text/html")


def build_json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def _is_json_request(request: web.Request) -> bool:
    return request.path.startswith(API_PREFIX + "/") or request.path == "/workloads.json"


def _is_dns_rebinding(request: web.Request) -> bool:
    """Return whether `request` reached a loopback address under a non-local host name.

    Otherwise any website could read the console by resolving its own domain to 127.0.0.1.
    """
    local_address = request.get_extra_info("sockname")
    if not isinstance(local_address, tuple) or not ipaddress.ip_address(local_address[0]).is_loopback:
        return False
    try:
        host_name = request.url.host or ""
        if host_name.rpartition(".")[2] != "localhost":
            ipaddress.ip_address(host_name)
    except ValueError:
        return True
    return False


def _format_amount_filter(amount: float | None, resource: ResourceName) -> str:
    return formatters.format_amount(resource, amount)


def _format_workload_url(workload: Any) -> str:
    return "/workloads/" + "/".join(quote(part, safe="") for part in (workload.namespace, workload.kind, workload.name))
