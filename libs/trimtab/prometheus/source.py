"""The address, credentials and label matchers of a Prometheus server."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from trimtab.errors import InvalidInputError
from trimtab.units import DAY_S

_MATCHER_PATTERN = re.compile(
    r"""\s*([A-Za-z_]\w*)\s*(=~|!~|!=|==?)\s*("(?:[^"\\]|\\.)*"|'[^']*'|[^,"'{}\s]*)\s*(?:,|$)""", re.A
)
_HEADER_PATTERN = re.compile(r"([\w-]+)\s*[:=]\s*([^\x00-\x1f\x7f]*)", re.A)


@dataclass(frozen=True)
class PrometheusSource:
    url: str = field(repr=False)
    token_file: Path | None = None  # Read for every query, since tokens are rotated.
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    ca_file: Path | None = None
    matchers: tuple[str, ...] = ()
    history_s: float = 14 * DAY_S
    step_s: int = 300
    aws_region: str | None = None  # If set, requests are signed with SigV4.

    @property
    def redacted_url(self) -> str:
        """The address without a password."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def build_selector(self, metric: str, *matchers: str) -> str:
        return format_selector(metric, *matchers, *self.matchers)


def format_selector(metric: str, *matchers: str) -> str:
    return metric + "{" + ",".join(matchers) + "}"


def get_matcher_label(matcher: str) -> str:
    return re.split("[=!]", matcher, maxsplit=1)[0]


def format_matcher(label: str, value: str, operator: str = "=") -> str:
    """Return a PromQL label matcher, with `value` quoted and escaped."""
    return label + operator + json.dumps(value, ensure_ascii=False)


def parse_selector(text: str) -> tuple[str, ...]:
    """Return the matchers in `text`, such as `cluster=prod,team!=x` or PromQL's `{cluster=~"prod.*"}`."""
    remaining_text, matchers = text.strip().removeprefix("{").removesuffix("}").strip(), []
    while remaining_text:
        if (match := _MATCHER_PATTERN.match(remaining_text)) is None:
            raise InvalidInputError(f"{text!r} is not a label selector such as cluster=prod")
        label, operator, value = match[1], match[2].replace("==", "="), match[3]
        matchers.append(
            label + operator + value if value[:1] == '"' else format_matcher(label, value.strip("'"), operator)
        )
        remaining_text = remaining_text[match.end() :]
    return tuple(matchers)


def parse_header(text: str) -> tuple[str, str]:
    if (match := _HEADER_PATTERN.fullmatch(text.strip())) is None:
        raise InvalidInputError("a header for Prometheus must be one line, such as 'X-Scope-OrgID: team-a'")
    return match[1], match[2]
