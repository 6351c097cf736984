"""Properties of the selector parser and of the selector index."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab.api.objects import SelectorRequirement
from trimtab.cluster.selectors import SelectorIndex, build_selector, match_selector, parse_selector
from trimtab.errors import InvalidInputError

EXAMPLE_LIMIT = settings(max_examples=60)

label_keys = st.sampled_from(["app", "in", "example.com/tier"])
label_values = st.sampled_from(["", "web", "a.b-c_d", "notin"])
requirements = st.builds(
    SelectorRequirement,
    label_keys,
    st.sampled_from(["In", "NotIn"]),
    st.sets(label_values, min_size=1).map(lambda value_set: tuple(sorted(value_set))),
) | st.builds(SelectorRequirement, label_keys, st.sampled_from(["Exists", "DoesNotExist"]), st.just(()))
selectors = st.lists(requirements, max_size=3).map(build_selector)


@EXAMPLE_LIMIT
@given(st.text("0123456789.+-eEimMsh ,=!()<an\n\N{ARABIC-INDIC DIGIT ONE}", max_size=12))
def test_arbitrary_text_parses_or_raises_invalid_input(text):
    with suppress(InvalidInputError):
        assert parse_selector(text) == parse_selector(f" {text} ")


@pytest.mark.parametrize("text", [",", "a,", "a,,b", "=b", "a b", "a in b", "a in (b", "a>x", "!a=b"])
def test_malformed_text_is_rejected(text):
    with pytest.raises(InvalidInputError):
        parse_selector(text)


@EXAMPLE_LIMIT
@given(selectors, st.sampled_from(["", " "]))
def test_formatted_selector_round_trips(selector, space):
    def format_requirement(requirement):
        if requirement.operator in ("Exists", "DoesNotExist"):
            return requirement.key if requirement.operator == "Exists" else f"!{requirement.key}"
        if len(requirement.values) == 1:
            return space.join((requirement.key, "=" if requirement.operator == "In" else "!=", requirement.values[0]))
        return f"{requirement.key} {requirement.operator.lower()}{space}({f',{space}'.join(requirement.values)})"

    assert parse_selector(f",{space}".join(map(format_requirement, selector))) == selector


@EXAMPLE_LIMIT
@given(st.lists(st.tuples(st.integers(0, 4), st.none() | selectors)), st.dictionaries(label_keys, label_values))
def test_selector_index_agrees_with_linear_scan(changes, labels):
    index = SelectorIndex()
    for name, selector in changes:
        index.set_selector(name, selector)
    assert sorted(index.find_matching_keys(labels)) == sorted(
        name for name, selector in dict(changes).items() if match_selector(selector, labels)
    )
