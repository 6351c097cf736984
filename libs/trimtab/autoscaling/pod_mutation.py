"""Sets the requests and limits of a new pod, as admission does."""

from msgspec.structs import replace

from trimtab.api.annotations import CANARY, ORIGINAL_SIZES
from trimtab.api.objects import Pod
from trimtab.autoscaling.canary import CanaryGuard
from trimtab.autoscaling.constraints import ConstraintBuilder, FittedSpec, fit_to_targets
from trimtab.autoscaling.policy import SizingPolicy, is_resize_supported
from trimtab.autoscaling.startup_boost import apply_startup_boost
from trimtab.autoscaling.targets import TargetResolver
from trimtab.cluster.limit_ranges import apply_limit_range_defaults
from trimtab.cluster.original_resources import decode_originals, encode_originals_annotation, restore_originals
from trimtab.cluster.pod_resources import get_spec_sizes
from trimtab.cluster.view import ClusterView


class PodMutator:
    def __init__(
        self,
        view: ClusterView,
        targets: TargetResolver,
        constraint_builder: ConstraintBuilder,
        canary_guard: CanaryGuard,
    ) -> None:
        self._canary_guard = canary_guard
        self._view, self._targets, self._constraint_builder = view, targets, constraint_builder

    def mutate_pod(
        self,
        pod: Pod,
        policy: SizingPolicy,
        replaced_pod: Pod | None,
        *,
        may_be_canary: bool = True,
        needs_larger_node: bool = False,
    ) -> tuple[Pod, FittedSpec]:
        """Return `pod` sized under `policy`, and its fitted spec before any startup boost.

        The quota that `replaced_pod` uses counts as available. With `needs_larger_node`, no node limits the size.
        """
        # A new pod that names its node bypasses the scheduler, and the kubelet rejects it if it is too large.
        bound_pod = replace(pod, spec=replace(pod.spec, node_name=pod.node)) if pod.node else pod
        constraints = self._constraint_builder.build_constraints(
            bound_pod, replaced_pod, needs_larger_node=needs_larger_node
        )
        original_spec = apply_limit_range_defaults(
            restore_originals(pod.spec, decode_originals(pod)), constraints.limit_ranges
        )
        original_pod = pod if original_spec is pod.spec else replace(pod, spec=original_spec)
        targets = self._canary_guard.restrict_targets(
            original_pod,
            policy,
            self._targets.get_targets(original_pod, policy),
            replaced_uid=replaced_pod.uid if replaced_pod else "",
            may_be_canary=may_be_canary,
        )
        fitted = fit_to_targets(original_spec, targets, constraints)
        final_spec = fitted.spec
        if policy.has_startup_boost and is_resize_supported(self._view):  # An in-place resize removes the boost.
            final_spec = apply_startup_boost(replace(pod, spec=final_spec), policy, constraints)
        annotations = {key: value for key, value in pod.annotations.items() if key not in (ORIGINAL_SIZES, CANARY)}
        if fitted.spec != original_spec and self._canary_guard.is_canary_size(pod, policy, get_spec_sizes(fitted.spec)):
            annotations[CANARY] = "true"
        annotations |= encode_originals_annotation(original_spec, fitted.spec, final_spec)
        return replace(pod, spec=final_spec, annotations=annotations), fitted
