"""The CSI driver of a PersistentVolume, and the attachment limits of a CSINode."""

from msgspec import Raw

from trimtab.api.cluster_scoped import CsiNode
from trimtab.kube.conversion.common import ApiStruct, ObjectMeta, RawObject, decode_json_as

# CSI migration counts these in-tree volume sources toward the limit of the driver that replaced them.
_MIGRATED_DRIVERS = {
    "awsElasticBlockStore": "ebs.csi.aws.com",
    "azureDisk": "disk.csi.azure.com",
    "azureFile": "file.csi.azure.com",
    "cinder": "cinder.csi.openstack.org",
    "gcePersistentDisk": "pd.csi.storage.gke.io",
    "portworxVolume": "pxd.portworx.com",
    "vsphereVolume": "csi.vsphere.vmware.com",
}


class _CsiSource(ApiStruct):
    driver: str = ""


class _Allocatable(ApiStruct):
    count: int | None = None


class _CsiNodeDriver(ApiStruct):
    name: str
    allocatable: _Allocatable | None = None


class _CsiNodeSpec(ApiStruct):
    drivers: tuple[_CsiNodeDriver, ...] | None = None


def parse_csi_driver(raw_object: RawObject) -> str:
    """Return the driver of a PersistentVolume, or "" if it has none."""
    spec = decode_json_as(raw_object.spec, dict[str, Raw])
    if "csi" in spec:
        return decode_json_as(spec["csi"], _CsiSource).driver
    return next((driver for source, driver in _MIGRATED_DRIVERS.items() if source in spec), "")


def convert_csi_node(metadata: ObjectMeta, raw_object: RawObject) -> CsiNode:
    limits = {
        driver.name: driver.allocatable.count
        for driver in decode_json_as(raw_object.spec, _CsiNodeSpec).drivers or ()
        if driver.allocatable and driver.allocatable.count is not None
    }
    return CsiNode(**metadata.get_common_fields(), attachment_limits=limits)
