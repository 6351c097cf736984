"""Label selectors: parsing, matching, and an index that finds the selectors that match a set of labels."""

import math
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from trimtab.api.objects import Selector, SelectorRequirement
from trimtab.errors import InvalidInputError

KeyT = TypeVar("KeyT", bound=Hashable)

_KEY, _VALUE = r"[A-Za-z0-9][-\w./]*+", r"[-\w.]*+"
_CLAUSE = re.compile(
    rf"\s*+(?:!\s*+(?P<absent>{_KEY})|(?P<key>{_KEY})(?:\s*+(?P<sign>==|=|!=|<|>)\s*+(?P<value>{_VALUE})"
    rf"|\s++(?P<word>in|notin)\s*+\((?P<values>\s*+{_VALUE}\s*+(?:,\s*+{_VALUE}\s*+)*+)\))?)\s*+(?:,(?=.)|\Z)",
    re.ASCII,
)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", "<": "Lt", ">": "Gt", None: "Exists"}


def is_requirement_met(requirement: SelectorRequirement, value: str | None) -> bool:
    """Return whether a label's `value`, which is `None` if the label is missing, meets `requirement`."""
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" if value is not None and len(requirement.values) == 1:
            try:
                difference = int(value) - int(requirement.values[0])
            except ValueError:
                return False
            return difference > 0 if requirement.operator == "Gt" else difference < 0
    return False


def match_selector(selector: Selector | None, labels: Mapping[str, str]) -> bool:
    if selector is None:
        return False
    for requirement in selector:  # noqa: SIM110 (a generator would double the cost of this hot loop)
        if not is_requirement_met(requirement, labels.get(requirement.key)):
            return False
    return True


def build_selector(
    requirements: Iterable[SelectorRequirement] = (), labels: Mapping[str, str] | None = None
) -> Selector:
    """Return the canonical selector for `requirements` and an exact match of `labels`."""
    label_requirements = (SelectorRequirement(key, "In", (value,)) for key, value in (labels or {}).items())
    return tuple(
        sorted(
            {*requirements, *label_requirements},
            key=lambda requirement: (requirement.key, requirement.operator, requirement.values),
        )
    )


def parse_selector(text: str) -> Selector:
    """Parse a selector in the syntax of `kubectl -l`: `app=web,tier in (a,b),!canary`."""
    requirements, position = [], 0
    while text[position:].strip():
        clause = _CLAUSE.match(text, position)
        if clause is None or (clause["sign"] in ("<", ">") and not clause["value"].isdecimal()):
            raise InvalidInputError(f"{text!r} is not a label selector such as app=web,tier in (a,b)")
        values_text = clause["values"] if clause["word"] else clause["value"]
        values = () if values_text is None else tuple(sorted({value.strip() for value in values_text.split(",")}))
        operator = "DoesNotExist" if clause["absent"] else _OPERATORS[clause["sign"] or clause["word"]]
        requirements.append(SelectorRequirement(clause["absent"] or clause["key"], operator, values))
        position = clause.end()
    return build_selector(requirements)


class SelectorIndex(Generic[KeyT]):
    """Selectors by key, each indexed under one label that it requires."""

    def __init__(self) -> None:
        self._by_label: dict[tuple[str, str] | None, dict[KeyT, Selector]] = {}
        self._labels_by_key: dict[KeyT, list[tuple[str, str] | None]] = {}

    def __len__(self) -> int:
        return len(self._labels_by_key)

    def set_selector(self, key: KeyT, selector: Selector | None) -> None:
        """Replace the selector of `key`; `None` removes it."""
        if (old_labels := self._labels_by_key.get(key)) and self._by_label[old_labels[0]][key] == selector:
            return
        self.discard_key(key)
        if selector is None:
            return
        # The label with the fewest selectors, since many may share one such as `app.kubernetes.io/part-of`.
        labels: list[tuple[str, str] | None] = [None]
        min_count = math.inf
        for requirement in selector:
            if requirement.operator == "In" and min_count:
                group = [(requirement.key, value) for value in set(requirement.values)]
                if (count := sum([len(self._by_label.get(label, ())) for label in group])) < min_count:
                    labels, min_count = [*group], count
        self._labels_by_key[key] = labels
        for label in labels:
            self._by_label.setdefault(label, {})[key] = selector

    def discard_key(self, key: KeyT) -> None:
        for label in self._labels_by_key.pop(key, ()):
            del self._by_label[label][key]
            if not self._by_label[label]:
                del self._by_label[label]

    def find_matching_keys(self, labels: Mapping[str, str]) -> list[KeyT]:
        if not self._by_label:
            return []
        return [
            key
            for label in (None, *labels.items())
            if (selectors := self._by_label.get(label))
            for key, selector in selectors.items()
            if match_selector(selector, labels)
        ]


def apply_match_label_keys(
    selector: Selector | None,
    labels: Mapping[str, str],
    match_keys: tuple[str, ...],
    mismatch_keys: tuple[str, ...] = (),
) -> Selector | None:
    """Add `matchLabelKeys` and `mismatchLabelKeys` to `selector`, which in a stored pod may include them already."""
    if selector is None or not (match_keys or mismatch_keys):
        return selector
    requirements = [SelectorRequirement(key, "In", (labels[key],)) for key in match_keys if key in labels]
    if mismatch_keys:
        requirements += [SelectorRequirement(key, "NotIn", (labels[key],)) for key in mismatch_keys if key in labels]
    return selector if all(map(selector.__contains__, requirements)) else build_selector([*selector, *requirements])
