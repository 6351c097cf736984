"""Which descheduler policy the settings select."""

from collections.abc import Sequence

from msgspec.structs import replace

from trimtab.descheduling.plugin_arguments import (
    FailedPodsArguments,
    HighNodeUtilizationArguments,
    PodLifeTimeArguments,
    RestartsArguments,
)
from trimtab.descheduling.policy import DEFAULT_PROTECTIONS, DeschedulerPolicy, DeschedulerProfile
from trimtab.settings import Settings

REBALANCE_POLICY = DeschedulerPolicy(profiles=(DeschedulerProfile(includes_soft=True, ignores_scratch_volumes=True),))
_STATUS_ARGUMENT_TYPES = (FailedPodsArguments, PodLifeTimeArguments, RestartsArguments)


def resolve_descheduler_policy(settings: Settings) -> DeschedulerPolicy | None:
    """Return the policy that `settings` select, or `None` if violations are only to be reported."""
    if settings.policy is not None:
        # Imported lazily, so that a process without a policy file does not load the YAML library.
        from trimtab.descheduling.policy_file import parse_policy

        policy = parse_policy(settings.policy)
    elif settings.rebalance:
        policy = REBALANCE_POLICY
    elif settings.consolidate:
        policy = DeschedulerPolicy(profiles=())
    else:
        return None
    profiles = policy.profiles
    if settings.default_constraints:
        profiles = tuple(replace(profile, includes_default=True) for profile in profiles)
    if settings.consolidate:
        profiles += _build_consolidation_profiles(profiles or REBALANCE_POLICY.profiles)
    return replace(policy, profiles=profiles)


def _build_consolidation_profiles(profiles: Sequence[DeschedulerProfile]) -> tuple[DeschedulerProfile, ...]:
    """Return HighNodeUtilization with no thresholds, under the protections of the most similar plugins in `profiles`.

    A profile for failed or expired pods often disables protections, which must not release healthy pods.
    """
    profiles = (
        [profile for profile in profiles if isinstance(profile.arguments, HighNodeUtilizationArguments)]
        or [profile for profile in profiles if not isinstance(profile.arguments, _STATUS_ARGUMENT_TYPES)]
        or [replace(profile, protections=profile.protections | DEFAULT_PROTECTIONS) for profile in profiles]
    )
    arguments = HighNodeUtilizationArguments(thresholds={})
    distinct_profiles: list[DeschedulerProfile] = []
    for profile in profiles:
        profile = replace(profile, arguments=arguments, included_namespaces=frozenset(), pod_selector=())
        if profile not in distinct_profiles:
            distinct_profiles.append(profile)
    return tuple(distinct_profiles)
