"""Well-known node labels, and the labels that Trimtab reads or writes."""

HOSTNAME_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"
REGION_LABEL = "topology.kubernetes.io/region"
INSTANCE_TYPE_LABEL = "node.kubernetes.io/instance-type"
POD_TEMPLATE_HASH_LABEL = "pod-template-hash"
UPDATE_MODE_LABEL = "trimtab.io/update-mode"  # on a workload or a namespace: acts as a VPA object with that mode
