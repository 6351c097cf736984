"""ImageLocality: prefers nodes that already have the container images of a pod."""

from functools import cached_property

import numpy as np

from trimtab.scheduling.interface import MAX_NODE_SCORE, ScorePlugin, ScoreState
from trimtab.scheduling.node_table import FloatArray
from trimtab.units import MIB

_MIN_IMAGE_BYTES, _MAX_IMAGE_BYTES_PER_CONTAINER = 23 * MIB, 1000 * MIB


class ImageLocality(ScorePlugin):
    weight = 1

    def score_nodes(self, state: ScoreState) -> FloatArray | None:
        return None if self._scores is None else self._scores.take(state.node_indexes)

    @cached_property
    def _scores(self) -> FloatArray | None:
        containers = self.context.pod.spec.containers
        columns = (self.context.node_table.get_scaled_image_bytes(container.image) for container in containers)
        if not (image_sizes := [sizes for sizes in columns if sizes is not None]):
            return None
        max_bytes = _MAX_IMAGE_BYTES_PER_CONTAINER * len(containers)
        total_bytes = np.clip(np.add.reduce(image_sizes), _MIN_IMAGE_BYTES, max_bytes)
        scores: FloatArray = np.floor(
            MAX_NODE_SCORE * (total_bytes - _MIN_IMAGE_BYTES) / (max_bytes - _MIN_IMAGE_BYTES)
        )
        return scores
