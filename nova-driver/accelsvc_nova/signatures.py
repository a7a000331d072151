"""The methods of Nova that the driver overrides or calls. Most are private, so any release may change them."""

import inspect

import nova.privsep.path
from nova.virt.libvirt import driver, guest, host

_KNOWN = {
    driver.LibvirtDriver: {
        "init_host": "self host",
        "cleanup_host": "self host",
        "update_provider_tree": "self provider_tree nodename allocations",
        "spawn": "self context instance image_meta injected_files admin_password allocations network_info "
        "block_device_info power_on accel_info",
        "finish_migration": "self context migration instance disk_info network_info image_meta resize_instance "
        "allocations",
        "reboot": "self context instance network_info reboot_type",
        "unrescue": "self context instance",
        "_hard_reboot": "self context instance network_info share_info block_device_info accel_info",
        "_get_guest_config": "self instance network_info image_meta disk_info rescue block_device_info context mdevs "
        "accel_info",
        "_guest_add_mdevs": "self guest chosen_mdevs",
        "_vgpu_allocations": "self allocations",
        "_get_mediated_devices": "self types",
        "_get_all_assigned_mediated_devices": "self instance",
        "_get_supported_mdev_resource_classes": "self",
    },
    host.Host: {"get_hostname": "self", "get_node_uuid": "self", "get_guest": "self instance"},
    guest.Guest: {"get_xml_desc": "self dump_inactive"},
    nova.privsep.path: {"writefile": "path mode content"},
}


def unrecognised() -> list[str]:
    """Those that are gone, or whose parameters start otherwise. Further parameters are passed on untouched."""
    return [
        name
        for owner, methods in _KNOWN.items()
        for name, parameters in methods.items()
        if not _starts_with(getattr(owner, name, None), parameters.split())
    ]


def _starts_with(method: object, parameters: list[str]) -> bool:
    if not callable(method):
        return False
    # privsep wraps its functions in a partial, whose first argument is the function.
    function = getattr(method, "args", [method])[0]
    return list(inspect.signature(function).parameters)[: len(parameters)] == parameters
