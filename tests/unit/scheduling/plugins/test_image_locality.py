"""The ImageLocality plugin."""

import pytest

from tests.support.api_builders import build_node
from tests.support.scheduling_fixture import PluginFixture, build_pod
from trimtab.api.objects import (
    Container,
)
from trimtab.scheduling.plugins.image_locality import ImageLocality
from trimtab.units import MIB

NODES = [
    build_node("a1", image_bytes={"large:latest": 4000 * MIB, "medium:1": 1024 * MIB, "small:1": 40 * MIB}),
    build_node("b1"),
]


@pytest.mark.parametrize(
    ("image", "expected_scores"),
    [
        ("large", [100, 0]),
        ("medium:1", [50, 0]),
        ("small:1", [0, 0]),
        ("medium:2", None),
    ],
)
def test_score_scales_with_image_size_and_node_fraction(image, expected_scores):
    pod = build_pod(containers=(Container("app", image=image),))
    assert PluginFixture(ImageLocality, pod, NODES).score_nodes() == expected_scores
