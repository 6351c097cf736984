"""A small cluster under one VPA object, for tests of sizing that need no API server."""

import pytest
from msgspec.structs import replace

from tests.support.api_builders import WEB, apply_heartbeats, build_deployment, build_nodes, build_record
from trimtab.api.autoscaling import (
    ContainerRecommendation,
    ContainerResourcePolicy,
    HorizontalPodAutoscaler,
    VerticalPodAutoscaler,
)
from trimtab.api.objects import Container, ContainerStatus, PodSpec, Resources
from trimtab.api.records import Recommendation
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.view import ClusterView
from trimtab.settings import Settings
from trimtab.units import parse_amount, parse_millicores

NOW_S = 600.0  # The pods started at time 0.
PRESERVE_RATIO_POLICIES = (ContainerResourcePolicy(preserves_limit_ratio=True),)
WIDE_BOUNDS = {"lower": "1m/1Mi", "upper": "100/100Gi"}

parametrize_update_mode = pytest.mark.parametrize("mode", ["Recreate", "InPlaceOrRecreate"])


def parse_resources(text):
    """Parse CPU and memory, as in `100m/128Mi`. `-` means unset."""
    cpu, memory = text.split("/")
    return Resources(None if cpu == "-" else parse_millicores(cpu), None if memory == "-" else parse_amount(memory))


def build_container(requests, limits="-/-", name="app", **fields):
    return Container(name, parse_resources(requests), parse_resources(limits), **fields)


def build_container_recommendation(target, name="app", *, lower=None, upper=None, peak="-/-", usage="-/-", **fields):
    """Build a recommendation whose bounds `lower` and `upper` default to `target`."""
    bounds = (parse_resources(lower or target), parse_resources(upper or target))
    return ContainerRecommendation(
        name,
        parse_resources(target),
        *bounds,
        peak_usage=parse_resources(peak),
        recent_usage=parse_resources(usage),
        **fields,
    )


def build_oom_statuses(killed_s=NOW_S - 1, name="app", started_s=0.0):
    return (ContainerStatus(name, restart_count=1, oom_killed_s=killed_s, oom_started_s=started_s),)


class SizingFixture:
    """The Deployment shop/web on nodes of 4 CPUs and 16Gi. `vpa_fields` are the fields of its VPA object."""

    def __init__(self, *containers, node_names="a1 b1 c1", extra_objects=(), spec_fields=None, **vpa_fields):
        self.vpa = VerticalPodAutoscaler(name="web", namespace="shop", uid="vpa-1", **{"target": WEB, **vpa_fields})
        workload = build_deployment(node_names, template=PodSpec(containers, **(spec_fields or {})))
        self.view = ClusterView.from_objects([*build_nodes(), *workload, self.vpa, *extra_objects])
        apply_heartbeats(self.view, NOW_S)
        self.sizer = PodSizer(self.view, Settings())

    def build_recommendation_record(self, *recommendations, **fields):
        fields = {"vpa_name": "web", "vpa_uid": "vpa-1", **fields}
        return build_record(Recommendation(WEB, recommendations, "adaptive", **fields), NOW_S)

    def send_recommendation(self, *recommendations, **fields):
        self.sizer.on_record(self.build_recommendation_record(*recommendations, **fields))
        return self

    def put_object(self, kube_object):
        return self.view.store_object(kube_object.kind, kube_object.namespace, kube_object.name, kube_object)

    @property
    def pod(self):
        return self.view.get_namespace("shop").pods["web-0"]

    def update_pod(self, **fields):
        self.put_object(replace(self.pod, **fields))
        return self

    def evaluate_resize(self, now_s=NOW_S, **options):
        return self.sizer.evaluate_resize(self.pod, now_s, **options)

    def admit_new_pod(self):
        """Return an additional replica as admission would size it."""
        return self.sizer.mutate_pod(replace(build_replacement(self.view, self.pod), name=""))

    def apply_resize(self, resize):
        """Apply `resize` to `self.pod`, as the evictor, admission and the kubelet would."""
        if not resize.is_in_place:
            admitted_pod = self.sizer.mutate_pod(build_replacement(self.view, self.pod))
            return self.update_pod(spec=admitted_pod.spec, annotations=admitted_pod.annotations, container_statuses=())
        return self.update_pod(spec=apply_sizes(self.pod.spec, resize.sizes))


def apply_sizes(spec, sizes):
    sizes_by_container = {size.container: size for size in sizes}
    containers = tuple(
        replace(container, requests=size.requests, limits=size.limits)
        if (size := sizes_by_container.get(container.name))
        else container
        for container in spec.containers
    )
    return replace(spec, containers=containers)


def get_container_sizes(pod_or_resize):
    """Return the requests and limits of a `Pod` or a `PlannedResize`, by container name."""
    if hasattr(pod_or_resize, "sizes"):
        return {size.container: (size.requests, size.limits) for size in pod_or_resize.sizes}
    return {container.name: (container.requests, container.limits) for container in pod_or_resize.spec.containers}


def build_app_sizes(requests, limits="-/-"):
    return {"app": (parse_resources(requests), parse_resources(limits))}


def build_hpa(resource, name="web"):
    """Build an HPA that scales shop/web on the utilisation of `resource`."""
    return HorizontalPodAutoscaler(name=name, namespace="shop", target=WEB, utilization_metrics=((resource, ""),))


def build_external_vpa_fields(*recommendations):
    """Return the fields of a VPA object to whose status an external recommender wrote `recommendations`."""
    return {"recommender": "external", "recommendations": recommendations}
