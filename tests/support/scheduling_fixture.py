"""Runs one plugin of the scheduler model on a small cluster."""

import numpy as np

from tests.support.api_builders import build_pod_spec, build_replica
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.interface import CycleState, PodContext, ScoreState, StaticFilterPlugin
from trimtab.scheduling.node_table import intersect_masks
from trimtab.scheduling.simulation import SchedulingSimulation


def build_pod(node_name="", *, app="web", namespace="shop", pvc_names=(), **spec_fields):
    """Return a pod named after `app` and `node_name`, which is unbound if `node_name` is empty."""
    spec = build_pod_spec(**spec_fields)
    return build_replica(
        f"{app}-{node_name}", node_name, app=app, namespace=namespace, template=spec, pvc_names=pvc_names
    )


def build_cache(objects):
    return SchedulerCache(ClusterView.from_objects(objects))


def format_nodes(node_table, mask):
    """Return the sorted names of the nodes in `mask`, separated by spaces."""
    return " ".join(sorted(node_table.names[node_index] for node_index in mask.nonzero()[0]))


class PluginFixture:
    """An instance of `plugin_type` for the incoming `pod`, in a cluster that consists of `objects`."""

    def __init__(self, plugin_type, pod, objects):
        cache = build_cache(objects)
        simulation = SchedulingSimulation(cache)
        self.node_table, self.node_resources = simulation.node_table, simulation.node_resources
        spreads = [simulation.get_or_add_spread(skew) for skew in cache.get_pod_skews(pod)]
        strategy = cache.scoring_strategies[pod.spec.scheduler_name]
        context = PodContext(
            pod, compute_pod_requests(pod.spec), spreads, self.node_table, cache.request_table, strategy
        )
        self.plugin = plugin_type(context) if plugin_type.is_applicable(context) else None

    def get_node_indexes(self, node_names):
        return np.array([self.node_table.index_by_name[name] for name in node_names.split()])

    def filter_nodes(self):
        """Return the names of the nodes that pass the plugin, as `format_nodes` does."""
        masks = [self.node_table.all_nodes]
        if isinstance(self.plugin, StaticFilterPlugin):
            masks.append(self.plugin.match_nodes())
        elif self.plugin:
            masks += self.plugin.filter_nodes(CycleState(self.node_resources, self.node_table.all_nodes)).values()
        return format_nodes(self.node_table, intersect_masks(masks))

    def score_nodes(self, steered_node_names=""):
        """Return the scores of all nodes in the order of their names, or `None` if the plugin skips scoring."""
        node_indexes = np.argsort(self.node_table.names)
        steered_nodes = (
            self.node_table.build_mask(self.get_node_indexes(steered_node_names)) if steered_node_names else None
        )
        state = ScoreState(self.node_resources, node_indexes, node_indexes.size, steered_nodes)
        scores = self.plugin.score_nodes(state) if self.plugin else None
        return None if scores is None else scores.tolist()
