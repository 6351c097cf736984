"""NodeUnschedulable: a cordoned node accepts only the pods that tolerate the unschedulable taint."""

from trimtab.api.objects import Taint
from trimtab.api.refusals import RefusalCode
from trimtab.scheduling.interface import FailureReason, StaticFilterPlugin
from trimtab.scheduling.node_table import NodeMask
from trimtab.scheduling.plugins.taint_toleration import is_taint_tolerated

_UNSCHEDULABLE_TAINT = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")


class NodeUnschedulable(StaticFilterPlugin):
    failure_reason = FailureReason(RefusalCode.CORDON, "cordoned")

    def match_nodes(self) -> NodeMask:
        node_table, spec = self.context.node_table, self.context.pod.spec
        return node_table.get_or_compute_value(
            ("schedulable", spec.tolerations),
            lambda: ~node_table.cordoned_nodes | is_taint_tolerated(spec, _UNSCHEDULABLE_TAINT),
        )
