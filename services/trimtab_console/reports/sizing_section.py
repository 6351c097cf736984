"""The section of a workload report that explains whether its pods are resized."""

from collections.abc import Iterator

from msgspec.structs import replace

from trimtab.api.autoscaling import ContainerRecommendation, VerticalPodAutoscaler
from trimtab.api.hpa import HpaPhase
from trimtab.api.labels import UPDATE_MODE_LABEL
from trimtab.api.objects import RESOURCES, Container, Pod, WorkloadId
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling import in_place
from trimtab.autoscaling.hpa.description import describe_plan, describe_progress, format_requests
from trimtab.autoscaling.implicit_vpa import ImplicitVpa, describe_vpa
from trimtab.autoscaling.policy import is_external_recommender
from trimtab.autoscaling.protections import apply_protections
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES, get_change_direction, get_running_spec, get_spec_sizes
from trimtab_console.formatters import format_amount, format_count, format_resize, format_sentence, format_time
from trimtab_console.report_schema import PlanStep, ReportStatus, StatusStyle
from trimtab_console.reports.cluster_health import find_usage_notice
from trimtab_console.reports.report_section import ReportSection, add_evictor_progress
from trimtab_console.store.policy_limits import PolicyLimit, list_policy_limits
from trimtab_console.store.state import ConsoleState

_MAX_EVALUATED_PODS = 200  # a few milliseconds of work
# A setting that holds a request far from its usage outlasts the first, and describes the second in full.
_CODES_BELOW_POLICY_LIMITS = (RefusalCode.INSUFFICIENT_HISTORY, RefusalCode.MAX_ALLOWED)
# By phase, for pods that have the requests of the current step, which are not yet those of the plan.
_HPA_HEADLINES: dict[HpaPhase, tuple[StatusStyle, str]] = {
    "stepping": ("busy", "Verifying the replica count under its HPA"),
    "waiting": ("held", "The next step under its HPA is waiting"),
    "raised": ("held", "CPU was raised near maxReplicas"),
    "reverted": ("held", "The last step under its HPA was reverted"),
}


def build_sizing_section(state: ConsoleState, workload: WorkloadId, pods: list[Pod], now_s: float) -> ReportSection:
    section = _build_resize_section(state, workload, pods, now_s)
    if (sizing := state.sizing.pod_sizer.get_hpa_sizing(workload)) is None:
        return section
    clauses = [describe_progress(sizing)]
    if sizing.plan:
        effects = "; ".join(describe_plan(sizing.plan))
        clauses.append(f"the plan under its HPA is {format_requests(sizing.plan.requests)} of CPU per pod: {effects}")
    status = replace(section.status, details=(*section.status.details, *map(format_sentence, clauses)))
    if sizing.phase in _HPA_HEADLINES and status.code == "right-sized":
        style, headline = _HPA_HEADLINES[sizing.phase]
        # The first detail says that the requests match the recommendation, which is only the current step.
        details = (*map(format_sentence, clauses), *section.status.details[1:])
        status = ReportStatus(f"hpa-{sizing.phase}", style, headline, details)
    return section._replace(status=status)


def _build_resize_section(state: ConsoleState, workload: WorkloadId, pods: list[Pod], now_s: float) -> ReportSection:
    recommendations = state.sizing.get_recommendations(workload)
    summary = state.summaries.get_summary(workload, now_s)
    containers = list(summary.iter_containers() if summary else ())
    differences = tuple(_describe_differences(containers, recommendations))
    type_details = tuple(_describe_node_types(state.sizing.get_node_type_recommendations(workload)))
    differences = type_details if differences and type_details else differences
    vpa, pod_sizer = state.sizing.find_vpa(workload), state.sizing.pod_sizer
    if vpa is None:
        reason = (
            f"Sizes change only under the label {UPDATE_MODE_LABEL} or a VerticalPodAutoscaler, and neither applies."
        )
        status = ReportStatus("no-vpa", "quiet", "Not resized: it has no update mode", (reason, *differences))
        return ReportSection(status)
    if refusal := pods and pod_sizer.check_refused_size(pods[0]):
        details = (format_sentence(refusal.reason), *differences)
        return ReportSection(ReportStatus(refusal.code, "bad", "The cluster refused the new size", details))
    usage = state.get_container_usage(workload, summary, now_s) if summary else {}
    limits = list_policy_limits(vpa, containers, recommendations, usage)
    is_all_off = all(vpa.get_container_policy(container.name).is_off for container in containers)
    if inactive_status := _check_vpa_active(vpa, differences, has_recommendation=bool(recommendations) or is_all_off):
        if inactive_status.code == "no-advice" and (notice := find_usage_notice(state, now_s)):
            inactive_status = replace(inactive_status, details=(*inactive_status.details, f"{notice.headline}."))
        if inactive_status.code != "mode-initial" or not is_all_off:
            return ReportSection(inactive_status)

    mode_detail = format_sentence(f"{describe_vpa(vpa)} has updateMode {vpa.update_mode}")
    results = [(pod, result) for pod in _sample_pods(pods) if (result := _evaluate_pod(state, pod, now_s))]
    plan = tuple(_build_plan_step(pod, result) for pod, result in results)
    replanned_uids = {pod.uid for pod, result in results if isinstance(result, PlannedResize)}
    if pending_pods := [pod for pod in pods if pod.resize_status and pod.uid not in replanned_uids]:
        return ReportSection(_build_pending_status(pending_pods, len(pods), mode_detail, now_s), plan)
    if resizes := [result for _, result in results if isinstance(result, PlannedResize)]:
        is_sampled = len(pods) > _MAX_EVALUATED_PODS
        subject = "its pods" if is_sampled else f"{len(resizes)} of {format_count(len(pods), 'pod')}"
        status = ReportStatus("due", "busy", f"A resize is due for {subject}", (resizes[0].reason + ".", mode_detail))
        return ReportSection(add_evictor_progress(state, workload, pods, "resize", status, now_s), plan)
    diagnosis = results[0][1] if results else pod_sizer.diagnose_vpa(vpa, now_s)
    has_differences = bool(differences)
    limit_details = tuple(format_sentence(limit.description) for limit in limits)
    differences, type_details = (*differences, *limit_details), (*type_details, *limit_details)
    binding_limit = _find_binding_limit(limits, is_all_off=is_all_off)
    if isinstance(diagnosis, Refusal) and not (binding_limit and diagnosis.code in _CODES_BELOW_POLICY_LIMITS):
        details = (format_sentence(diagnosis.reason), *differences, mode_detail)
        return ReportSection(ReportStatus(diagnosis.code, "held", "Not resized as recommended", details), plan)
    if binding_limit:
        headline = f"Not sized to its usage, because of {binding_limit.setting}"
        style: StatusStyle = "bad" if binding_limit.is_short else "held"
        status = ReportStatus(binding_limit.code, style, headline, (*differences, mode_detail))
    elif has_differences and _has_request_out_of_bounds(containers, recommendations):
        reason = "Its pods are still starting, its VPA object has just changed, or its bounds allow no closer size."
        status = ReportStatus("not-due", "quiet", "No resize is due now", (reason, *differences, mode_detail))
    elif has_differences and not all(recommendation.can_scale_down for recommendation in recommendations.values()):
        reason = "The recommendation is an early estimate, and its bounds are still too wide to justify a change."
        details = (reason, *differences, mode_detail)
        status = ReportStatus("within-bounds", "quiet", "Waiting for more usage history", details)
    elif has_differences:
        reason = "Its requests are within the recommendation's bounds, so the difference is not worth a change yet."
        details = (reason, *differences, mode_detail)
        status = ReportStatus("within-bounds", "good", "Within the recommended range", details)
    else:
        details = ("Its requests match the recommendation.", *type_details, mode_detail)
        status = ReportStatus("right-sized", "good", "Right-sized", details)
    return ReportSection(status)


def _find_binding_limit(limits: list[PolicyLimit], *, is_all_off: bool) -> PolicyLimit | None:
    """Return the first of `limits` that holds a request far from its usage, preferring one that holds it too low."""
    binding_limits = [limit for limit in limits if limit.is_short or limit.is_excessive or is_all_off]
    return max(binding_limits, key=lambda limit: limit.is_short, default=None)


def _build_pending_status(pending_pods: list[Pod], pod_count: int, mode_detail: str, now_s: float) -> ReportStatus:
    """Describe the resizes that the API server has accepted, and that the kubelet has not applied."""
    pod = max(pending_pods, key=lambda pod: pod.resize_status in in_place.REFUSED_STATUSES)
    since = "" if pod.resize_since_s is None else f" since {format_time(pod.resize_since_s, now_s)}"
    detail = format_sentence(f"pod {pod.name}{since}: {in_place.describe_resize_status(pod)}")
    change = format_resize(get_spec_sizes(get_running_spec(pod)), get_spec_sizes(pod.spec))
    change_details = [f"The pod still runs with its earlier size. Not yet applied to {change}."] if change else []
    headline = f"A resize is pending for {len(pending_pods)} of {format_count(pod_count, 'pod')}"
    style: StatusStyle = "held" if pod.resize_status in in_place.REFUSED_STATUSES else "busy"
    return ReportStatus(RefusalCode.RESIZE_PENDING, style, headline, (detail, *change_details, mode_detail))


def _check_vpa_active(
    vpa: VerticalPodAutoscaler, differences: tuple[str, ...], *, has_recommendation: bool
) -> ReportStatus | None:
    """Return why `vpa` cannot resize running pods, or `None` if it can."""
    vpa_name = format_sentence(describe_vpa(vpa)).removesuffix(".")
    if vpa.validation_error and isinstance(vpa, ImplicitVpa):
        headline = "Not resized: a label or an annotation is invalid"
        return ReportStatus(RefusalCode.INVALID_POLICY, "bad", headline, (f"{vpa_name}: {vpa.validation_error}",))
    if vpa.validation_error:
        reason = f"{vpa_name}: {vpa.validation_error}"
        return ReportStatus("invalid-vpa", "bad", "Not resized: its VPA object is invalid", (reason,))
    if vpa.update_mode == "Off":
        reason = f"{vpa_name} asks for recommendations only."
        return ReportStatus("mode-off", "quiet", "Not resized: updateMode is Off", (reason, *differences))
    if not has_recommendation:
        reason = "A recommendation follows the first usage samples from metrics.k8s.io."
        if is_external_recommender(vpa.recommender):
            reason = f"{vpa_name} names the recommender {vpa.recommender}, which has written nothing to its status."
        return ReportStatus("no-advice", "quiet", "Waiting for the first recommendation", (reason,))
    if vpa.update_mode == "Initial":
        reason = f"{vpa_name} sizes pods as they are created, and never changes a running one."
        headline = "Only new pods are sized: updateMode is Initial"
        return ReportStatus("mode-initial", "quiet", headline, (reason, *differences))
    return None


def _sample_pods(pods: list[Pod]) -> list[Pod]:
    """Return at most `_MAX_EVALUATED_PODS` of `pods`, starting with one for each distinct spec and state."""
    if len(pods) <= _MAX_EVALUATED_PODS:
        return pods
    pods_by_state = {(pod.spec, pod.resize_status, pod.ready, bool(pod.container_statuses)): pod for pod in pods}
    return list({pod.uid: pod for pod in (*pods_by_state.values(), *pods)}.values())[:_MAX_EVALUATED_PODS]


def _evaluate_pod(state: ConsoleState, pod: Pod, now_s: float) -> PlannedResize | Refusal | None:
    rejected_sizes = state.activity.action_history.rejections.get_rejected_sizes(pod.uid, now_s)
    result = state.sizing.pod_sizer.evaluate_resize(pod, now_s, rejected_sizes=rejected_sizes)
    return apply_protections(state.view, pod, result, now_s)


def _build_plan_step(pod: Pod, result: PlannedResize | Refusal) -> PlanStep:
    if isinstance(result, Refusal):
        return PlanStep("resize", pod.name, f"Not resizing {pod.name}", format_sentence(result.reason), result.code)
    description = f"Resize {pod.name} in place" if result.is_in_place else f"Evict {pod.name} to resize it"
    return PlanStep("resize", pod.name, description, result.reason + ".")


def _has_request_out_of_bounds(
    containers: list[Container], recommendations: dict[str, ContainerRecommendation]
) -> bool:
    return any(
        not (recommendation.lower_bound.get_amount(resource) or 0)
        <= (request := container.requests.get_amount(resource) or 0)
        <= (recommendation.upper_bound.get_amount(resource) or request)
        for container in containers
        if (recommendation := recommendations.get(container.name))
        for resource in RESOURCES
    )


def _describe_node_types(by_node_type: dict[str, dict[str, ContainerRecommendation]]) -> Iterator[str]:
    """Yield one sentence for each container and node type, if a DaemonSet runs on several types."""
    for node_type, recommendations in by_node_type.items() if len(by_node_type) > 1 else ():
        for name, recommendation in recommendations.items():
            amounts = (
                f"{format_amount(resource, target)} of {RESOURCE_DISPLAY_NAMES[resource]}"
                for resource in RESOURCES
                if (target := recommendation.target.get_amount(resource))
            )
            yield f"On nodes of type {node_type}, the recommendation for {name} is {' and '.join(amounts)}."


def _describe_differences(
    containers: list[Container], recommendations: dict[str, ContainerRecommendation]
) -> Iterator[str]:
    """Yield one sentence for each of `containers` whose requests differ from the recommended target."""
    for container in containers:
        if (recommendation := recommendations.get(container.name)) is None:
            continue
        differences = [
            f"{format_amount(resource, target)} of {RESOURCE_DISPLAY_NAMES[resource]} (it requests "
            f"{format_amount(resource, request) if request else 'none'})"
            for resource in RESOURCES
            if (target := recommendation.target.get_amount(resource))
            and get_change_direction(resource, request := container.requests.get_amount(resource), target)
        ]
        if differences:
            yield f"The recommendation for {container.name} is {' and '.join(differences)}."
