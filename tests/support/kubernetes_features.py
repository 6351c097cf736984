"""The features that only some of the tested Kubernetes versions have."""

import pytest

from tests.harness.programs import KUBERNETES_RELEASE, KUBERNETES_VERSION

HAS_IN_PLACE_RESIZE = KUBERNETES_VERSION >= (1, 33)

requires_in_place_resize = pytest.mark.skipif(
    not HAS_IN_PLACE_RESIZE, reason=f"Kubernetes {KUBERNETES_RELEASE} has no in-place resize"
)
