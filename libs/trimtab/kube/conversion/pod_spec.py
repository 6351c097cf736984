"""Conversion of the spec of a pod or a pod template."""

from functools import lru_cache
from hashlib import sha256
from posixpath import normpath

import msgspec
from msgspec import Raw, field

from trimtab.api.objects import (
    RESOURCES,
    SCORE_LEVELING_CONSTRAINT,
    Container,
    EmptyDir,
    HostPort,
    Labels,
    PodAffinityTerm,
    PodSpec,
    Toleration,
    TopologySpreadConstraint,
)
from trimtab.kube.conversion.common import (
    ApiStruct,
    LabelSelector,
    NodeSelector,
    NodeSelectorTerm,
    Quantities,
    convert_label_selector,
    convert_node_selector,
    convert_node_term,
    convert_quantity,
    convert_requirements,
    convert_resources,
)
from trimtab.kube.conversion.heap import parse_declared_heap

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_SPEC_CACHE_SIZE = 8192
_EMPTY_LIST = Raw(b"[]")
_SCRATCH_DIRECTORIES = ("/tmp/", "/var/tmp/", "/run/", "/var/run/", "/var/cache/")


class ResourceRequirements(ApiStruct):
    requests: Quantities = {}
    limits: Quantities = {}


class _ContainerPort(ApiStruct):
    container_port: int = 0
    host_port: int = 0
    protocol: str = ""
    host_ip: str = field(default="", name="hostIP")


class _ResizePolicy(ApiStruct):
    resource_name: str = ""
    restart_policy: str = ""


class _Probe(ApiStruct):
    initial_delay_seconds: int = 0
    period_seconds: int = 10
    failure_threshold: int = 3

    def compute_timeout_s(self) -> int:
        return self.initial_delay_seconds + self.period_seconds * self.failure_threshold


class _ApiContainer(ApiStruct):
    name: str
    image: str = ""
    resources: ResourceRequirements = field(default_factory=ResourceRequirements)
    ports: tuple[_ContainerPort, ...] = ()
    restart_policy: str = ""
    resize_policy: tuple[_ResizePolicy, ...] = ()
    startup_probe: _Probe | None = None
    env: Raw = _EMPTY_LIST
    command: Raw = _EMPTY_LIST
    args: Raw = _EMPTY_LIST
    volume_mounts: Raw = _EMPTY_LIST


class _VolumeMount(ApiStruct):
    name: str = ""
    mount_path: str = ""


class _EmptyDirSource(ApiStruct):
    medium: str = ""  # Memory and HugePages are memory-backed


class _PresenceMarker(ApiStruct):
    """A field whose content is ignored; only its presence is used."""


class _ClaimSource(ApiStruct):
    claim_name: str = ""


class _Volume(ApiStruct, omit_defaults=True):
    name: str = ""
    persistent_volume_claim: _ClaimSource | None = None
    empty_dir: _EmptyDirSource | None = None
    host_path: _PresenceMarker | None = None
    ephemeral: _PresenceMarker | None = None
    gce_persistent_disk: _PresenceMarker | None = None
    aws_elastic_block_store: _PresenceMarker | None = None
    azure_disk: _PresenceMarker | None = None
    cinder: _PresenceMarker | None = None
    iscsi: _PresenceMarker | None = None
    rbd: _PresenceMarker | None = None

    def is_disk(self) -> bool:
        cloud_disks = (self.gce_persistent_disk, self.aws_elastic_block_store, self.azure_disk, self.cinder)
        return any((*cloud_disks, self.iscsi, self.rbd))


class _WeightedNodeTerm(ApiStruct):
    weight: int
    preference: NodeSelectorTerm


class _NodeAffinity(ApiStruct):
    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[_WeightedNodeTerm, ...] = field(default=(), name=_PREFERRED)


class _ApiPodAffinityTerm(ApiStruct):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class _WeightedPodTerm(ApiStruct):
    weight: int
    pod_affinity_term: _ApiPodAffinityTerm


class _PodAffinity(ApiStruct):
    required: tuple[_ApiPodAffinityTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[_WeightedPodTerm, ...] = field(default=(), name=_PREFERRED)


class _Affinity(ApiStruct):
    node_affinity: _NodeAffinity | None = None
    pod_affinity: _PodAffinity | None = None
    pod_anti_affinity: _PodAffinity | None = None


class _ApiSpreadConstraint(ApiStruct):
    topology_key: str
    max_skew: int = 1
    when_unsatisfiable: str = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class ApiPodSpec(ApiStruct, omit_defaults=True):
    containers: tuple[_ApiContainer, ...] = ()
    init_containers: tuple[_ApiContainer, ...] = ()
    resources: ResourceRequirements | None = None
    overhead: Quantities = {}
    node_name: str = ""
    node_selector: Labels = {}
    affinity: _Affinity | None = None
    tolerations: tuple[Toleration, ...] = ()
    topology_spread_constraints: tuple[_ApiSpreadConstraint, ...] = ()
    scheduler_name: str = ""
    priority: int = 0
    priority_class_name: str = ""
    host_network: bool = False
    active_deadline_seconds: int | None = None
    volumes: tuple[_Volume, ...] = ()
    resource_claims: tuple[_PresenceMarker, ...] = ()
    scheduling_gates: tuple[_PresenceMarker, ...] = ()

    def extract_pvc_names(self) -> tuple[str, ...]:
        """Remove and return the PVC names, which differ between the replicas of a StatefulSet."""
        names: tuple[str, ...] = ()
        for volume in self.volumes:
            if volume.persistent_volume_claim:
                names += (volume.persistent_volume_claim.claim_name,)
                volume.persistent_volume_claim = None
        return names

    def extract_empty_dirs(self) -> tuple[EmptyDir, ...]:
        """Remove volume names and mounts, since the token volume's name differs per pod, and return the emptyDirs."""
        media: dict[str, str] = {}
        for volume in self.volumes:
            if volume.empty_dir:
                media[volume.name] = volume.empty_dir.medium
            volume.name = ""
        mounts: list[_VolumeMount] = []
        for container in self.init_containers + self.containers:
            if media:
                mounts += _decode_mounts(container.volume_mounts) or ()
            container.volume_mounts = _EMPTY_LIST
        if not media:
            return ()
        data_volumes = {
            mount.name for mount in mounts if mount.name in media and not _is_scratch_path(mount.mount_path)
        }
        return tuple(EmptyDir(name, bool(medium) or name not in data_volumes) for name, medium in media.items())


@lru_cache(maxsize=4096)
def _is_scratch_path(mount_path: str) -> bool:
    return f"{normpath(mount_path)}/".startswith(_SCRATCH_DIRECTORIES)


_decode_mounts = msgspec.json.Decoder(tuple[_VolumeMount, ...] | None).decode
_encode_msgpack = msgspec.msgpack.Encoder().encode
_spec_cache: dict[bytes, PodSpec] = {}


def convert_pod_spec(spec: ApiPodSpec) -> PodSpec:
    """Convert `spec`, with a cache so that all replicas share one result."""
    empty_dirs = spec.extract_empty_dirs()
    # Hashed, since the encoding contains env values, which may be large or secret.
    key = sha256(_encode_msgpack((spec, empty_dirs))).digest()
    if (converted := _spec_cache.get(key)) is None:
        if len(_spec_cache) >= _SPEC_CACHE_SIZE:
            _spec_cache.clear()
        converted = _spec_cache[key] = _build_pod_spec(spec, empty_dirs)
    return converted


def _build_pod_spec(spec: ApiPodSpec, empty_dirs: tuple[EmptyDir, ...]) -> PodSpec:
    affinity = spec.affinity or _Affinity()
    node_affinity = affinity.node_affinity or _NodeAffinity()
    pod_resources = spec.resources or ResourceRequirements()
    has_host_path = any(volume.host_path for volume in spec.volumes)
    return PodSpec(
        containers=(
            *(_convert_container(container, spec.host_network, is_init=True) for container in spec.init_containers),
            *(_convert_container(container, spec.host_network, is_init=False) for container in spec.containers),
        ),
        pod_requests=convert_resources(pod_resources.requests),
        pod_limits=convert_resources(pod_resources.limits),
        overhead=convert_resources(spec.overhead),
        node_selector=convert_requirements((), spec.node_selector),
        required_node_affinity=convert_node_selector(node_affinity.required),
        preferred_node_affinity=tuple(
            convert_node_term(term.preference, term.weight) for term in node_affinity.preferred
        ),
        pod_affinity_terms=_convert_pod_terms(affinity.pod_affinity, is_anti_affinity=False)
        + _convert_pod_terms(affinity.pod_anti_affinity, is_anti_affinity=True),
        tolerations=spec.tolerations,
        topology_spread_constraints=tuple(
            constraint
            for constraint in map(_convert_spread_constraint, spec.topology_spread_constraints)
            if constraint != SCORE_LEVELING_CONSTRAINT
        ),
        scheduler_name=spec.scheduler_name or "default-scheduler",
        priority=spec.priority,
        priority_class_name=spec.priority_class_name,
        node_name=spec.node_name,
        has_local_storage=has_host_path or bool(empty_dirs),
        empty_dirs=empty_dirs,
        has_host_path=has_host_path,
        has_active_deadline=spec.active_deadline_seconds is not None,
        has_resource_claims=bool(spec.resource_claims),
        has_scheduling_gates=bool(spec.scheduling_gates),
        has_ephemeral_volumes=any(volume.ephemeral for volume in spec.volumes),
        has_inline_disks=any(volume.is_disk() for volume in spec.volumes),
        # Sidecars start one after another, and then the application's containers together.
        startup_probe_timeout_s=sum(_list_probe_timeouts_s(spec.init_containers))
        + max(_list_probe_timeouts_s(spec.containers), default=0),
    )


def _list_probe_timeouts_s(containers: tuple[_ApiContainer, ...]) -> list[int]:
    return [container.startup_probe.compute_timeout_s() for container in containers if container.startup_probe]


def _convert_container(container: _ApiContainer, host_network: bool, *, is_init: bool) -> Container:
    # The API server applies these two defaults to pods but not to templates: a missing request defaults to the
    # limit, and with `hostNetwork` every port is a host port.
    requests = container.resources.limits | container.resources.requests
    host_ports = (
        HostPort(port_number, port.protocol or "TCP", port.host_ip or "0.0.0.0")
        for port in container.ports
        if (port_number := port.host_port or (port.container_port if host_network else 0))
    )
    restart_resources = {
        policy.resource_name for policy in container.resize_policy if policy.restart_policy == "RestartContainer"
    }
    heap = parse_declared_heap(container.env, container.command, container.args)
    return Container(
        name=container.name,
        requests=convert_resources(requests),
        limits=convert_resources(container.resources.limits),
        other_requests=tuple(
            sorted((name, convert_quantity(name, requests[name])) for name in requests if name not in RESOURCES)
        ),
        role="app" if not is_init else "sidecar" if container.restart_policy == "Always" else "init",
        restart_on_resize=tuple(resource for resource in RESOURCES if resource in restart_resources),
        host_ports=tuple(host_ports),
        image=container.image,
        heap_bytes=heap.size_bytes,
        has_unknown_heap=heap.is_unknown,
    )


def _convert_pod_terms(affinity: _PodAffinity | None, *, is_anti_affinity: bool) -> tuple[PodAffinityTerm, ...]:
    if affinity is None:
        return ()
    weighted_terms = [(0, term) for term in affinity.required]
    weighted_terms += [(weighted_term.weight, weighted_term.pod_affinity_term) for weighted_term in affinity.preferred]
    return tuple(
        PodAffinityTerm(
            topology_key=term.topology_key,
            selector=convert_label_selector(term.label_selector),
            is_anti_affinity=is_anti_affinity,
            weight=weight,
            namespaces=term.namespaces,
            namespace_selector=convert_label_selector(term.namespace_selector),
            match_label_keys=term.match_label_keys,
            mismatch_label_keys=term.mismatch_label_keys,
        )
        for weight, term in weighted_terms
    )


def _convert_spread_constraint(constraint: _ApiSpreadConstraint) -> TopologySpreadConstraint:
    if constraint.max_skew < 1:
        raise ValueError(f"maxSkew must be at least 1, not {constraint.max_skew}")
    return TopologySpreadConstraint(
        topology_key=constraint.topology_key,
        max_skew=constraint.max_skew,
        is_hard=constraint.when_unsatisfiable != "ScheduleAnyway",
        selector=convert_label_selector(constraint.label_selector),
        match_label_keys=constraint.match_label_keys,
        min_domains=constraint.min_domains,
        honor_affinity=constraint.node_affinity_policy != "Ignore",
        honor_taints=constraint.node_taints_policy == "Honor",
    )
