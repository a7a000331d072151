"""Nova's libvirt driver, which here gives a guest every device of its accelerator requests, or does not start it.

The ARQs that Nova passes in are not used: it leaves them out at a host's boot and in a rescue, and mixes a port's in
at a reboot. Every definition of a guest passes through `_get_guest_config`, which reads them anew.
"""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any

import nova.conf
from keystoneauth1.exceptions import ClientException
from nova import exception, version
from nova.network import model as network_model
from nova.virt.libvirt import driver, utils
from oslo_log import log

from accelsvc_nova import hostdevs, mdevs, signatures
from accelsvc_nova.arqs import Api, Arq, of_type
from accelsvc_nova.errors import DeviceUnavailable, NotReady, ParentMissing
from accelsvc_nova.placement import DRIVER_TRAIT, Allocations, Placement, made_by_nova, require_covered

CONF = nova.conf.CONF
LOG = log.getLogger(__name__)
_RETRY_SECONDS = 2
# Shorter than the wait for the API: a parent needs only this host, and a dead card would hold up every boot.
_PARENT_SECONDS = 60
# In a server's system metadata: how many ARQs of its flavor it was spawned with.
_ARQ_COUNT = "accelsvc_arq_count"


class LibvirtDriver(driver.LibvirtDriver):  # type: ignore[misc]
    sysfs = Path("/sys")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if unknown := signatures.unrecognised():
            LOG.error(
                "accelsvc.LibvirtDriver does not recognise %s of Nova %s: upgrade accelsvc-nova, "
                "or set compute_driver = libvirt.LibvirtDriver",
                ", ".join(unknown),
                version.version_string(),
            )
            sys.exit(1)
        try:
            self._accelerator_api = Api()
        except (exception.InvalidConfiguration, ClientException) as error:
            LOG.error("accelsvc.LibvirtDriver cannot use [service_user]: %s", error)
            sys.exit(1)
        self._arq_mdevs: set[str] = set()  # all that this process has prepared
        self._has_published_trait = False
        self._stopping = False
        self._novas_providers: set[str] = set()
        self._started_at = float("-inf")
        super().__init__(*args, **kwargs)

    @property
    def _placement(self) -> Placement:
        return Placement(self.virtapi.reportclient, self._host.get_node_uuid(), self._novas_providers)

    # Starting and stopping nova-compute

    def init_host(self, host: str, *args: Any, **kwargs: Any) -> None:
        super().init_host(host, *args, **kwargs)
        self._stopping = False
        self._started_at = time.monotonic()

    def update_provider_tree(self, provider_tree: Any, nodename: str, *args: Any, **kwargs: Any) -> None:
        super().update_provider_tree(provider_tree, nodename, *args, **kwargs)
        self._novas_providers = made_by_nova(provider_tree, nodename)
        if self._stopping:
            provider_tree.remove_traits(nodename, DRIVER_TRAIT)
        else:
            provider_tree.add_traits(nodename, DRIVER_TRAIT)
            self._has_published_trait = True

    def cleanup_host(self, host: str, *args: Any, **kwargs: Any) -> None:
        # nova-compute may come back with the stock driver, which never removes a custom trait.
        self._stopping = True
        try:
            if self._has_published_trait:  # after a failed start, asking for the node's UUID could make up a new one
                self._placement.withdraw_trait()
        except (NotReady, ClientException):
            LOG.error("Could not take %s off this host's provider; do so before changing compute_driver", DRIVER_TRAIT)
        super().cleanup_host(host, *args, **kwargs)

    # Starting a guest

    def spawn(
        self,
        context: Any,
        instance: Any,
        image_meta: Any,
        injected_files: Any,
        admin_password: Any,
        allocations: Allocations,
        network_info: Any = None,
        block_device_info: Any = None,
        power_on: bool = True,
        accel_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        try:
            arqs = self._arqs_covering(instance, allocations)
        except NotReady:
            raise  # it may have passed when Nova tries the next host
        except DeviceUnavailable as error:
            # After any other exception Nova tries further hosts, and tells the owner only that it ran out of them.
            raise exception.BuildAbortException(instance_uuid=instance.uuid, reason=error.format_message()) from None
        if _profile(instance):
            instance.system_metadata[_ARQ_COUNT] = str(len(_of_flavor(instance, network_info, arqs)))
        before = (context, instance, image_meta, injected_files, admin_password, allocations, network_info)
        super().spawn(*before, block_device_info, power_on, None, *args, **kwargs)

    def finish_migration(
        self,
        context: Any,
        migration: Any,
        instance: Any,
        disk_info: Any,
        network_info: Any,
        image_meta: Any,
        resize_instance: bool,
        allocations: Allocations,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._arqs_covering(instance, allocations)
        before = (context, migration, instance, disk_info, network_info, image_meta, resize_instance)
        super().finish_migration(*before, allocations, *args, **kwargs)

    def reboot(
        self, context: Any, instance: Any, network_info: Any, reboot_type: str, *args: Any, **kwargs: Any
    ) -> None:
        # A soft reboot starts the XML that libvirt already has.
        if reboot_type == "SOFT" and (arqs := self._prepare_devices(context, instance, network_info)):
            xml = self._host.get_guest(instance).get_xml_desc(dump_inactive=True)
            if not self._has_exactly(xml, arqs, instance, network_info):
                LOG.warning("The guest's accelerators have changed, so its reboot is a hard one", instance=instance)
                reboot_type = "HARD"
        super().reboot(context, instance, network_info, reboot_type, *args, **kwargs)

    def _hard_reboot(
        self,
        context: Any,
        instance: Any,
        network_info: Any,
        share_info: Any,
        block_device_info: Any = None,
        accel_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # Nova begins by destroying the guest, so refuse while it still runs.
        self._prepare_devices(context, instance, network_info)
        if self._asks_for_nova_mdevs(instance) and not self._get_all_assigned_mediated_devices(instance):
            self._arqs_covering(instance, self._placement.allocations_of(instance.uuid))
        super()._hard_reboot(context, instance, network_info, share_info, block_device_info, None, *args, **kwargs)

    def unrescue(self, context: Any, instance: Any, *args: Any, **kwargs: Any) -> None:
        # Nova starts the XML that it saved before the rescue. The host may have been rebooted or rewired since.
        network_info = instance.get_network_info()
        if arqs := self._prepare_devices(context, instance, network_info):
            xml = Path(utils.get_instance_path(instance), "unrescue.xml").read_text()
            if not self._has_exactly(xml, arqs, instance, network_info):
                raise DeviceUnavailable("its devices have changed since before the rescue; a hard reboot attaches them")
        super().unrescue(context, instance, *args, **kwargs)

    def _get_guest_config(
        self,
        instance: Any,
        network_info: Any,
        image_meta: Any,
        disk_info: Any,
        rescue: Any = None,
        block_device_info: Any = None,
        context: Any = None,
        mdevs: list[str] | None = None,
        accel_info: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        arqs = self._prepare_devices(context, instance, network_info)
        arq_mdevs = [arq.handle_uuid for arq in of_type(arqs, "MDEV")]
        # Nova copies `mdevs` from the guest's last XML, where one of ours may be that is no longer this server's.
        if _profile(instance) and not self._asks_for_nova_mdevs(instance):
            mdevs = None
        nova_mdevs = [uuid for uuid in mdevs or () if uuid not in self._arq_mdevs]
        before = (instance, network_info, image_meta, disk_info, rescue, block_device_info, context)
        guest = super()._get_guest_config(*before, nova_mdevs, None, *args, **kwargs)
        hostdevs.add_functions(guest, of_type(arqs, "PCI"), self.sysfs)
        self._guest_add_mdevs(guest, arq_mdevs)
        return guest

    def _has_exactly(self, xml: str, arqs: list[Arq], instance: Any, network_info: Any) -> bool:
        """Whether a guest's XML has the devices of these ARQs, and beside them only Nova's own."""
        functions, mdev_uuids = hostdevs.in_xml(xml)
        functions -= _port_addresses(network_info) | {device.address for device in instance.pci_devices or ()}
        if self._asks_for_nova_mdevs(instance):
            mdev_uuids &= self._arq_mdevs
        wanted_mdevs = {arq.handle_uuid for arq in of_type(arqs, "MDEV")}
        return functions == hostdevs.addresses_of(of_type(arqs, "PCI")) and mdev_uuids == wanted_mdevs

    def _arqs_covering(self, instance: Any, allocations: Allocations | None) -> list[Arq]:
        owed = self._placement.accelerators_owed(allocations or {})
        if not owed and not _profile(instance):
            return []
        arqs = self._accelerator_api.bound_arqs(instance.uuid, self._host.get_hostname())
        require_covered(owed, arqs)
        return arqs

    def _prepare_devices(self, context: Any, instance: Any, network_info: Any) -> list[Arq]:
        """The ARQs to attach, with their mdevs created."""
        if not _profile(instance) and not _port_addresses(network_info):
            return []
        while True:
            try:
                return self._try_to_prepare(instance, network_info)
            except NotReady as error:
                patience = CONF.arq_binding_timeout
                if isinstance(error, ParentMissing):
                    patience = min(patience, _PARENT_SECONDS)
                # Without a token it is nova-compute that resumes its guests, one by one. They share the deadline.
                if getattr(context, "auth_token", None) or time.monotonic() >= self._started_at + patience:
                    raise
                LOG.info("Waiting to start the guest: %s", error.kwargs["reason"], instance=instance)
                time.sleep(_RETRY_SECONDS)

    def _try_to_prepare(self, instance: Any, network_info: Any) -> list[Arq]:
        listed = self._accelerator_api.bound_arqs(instance.uuid, self._host.get_hostname())
        if _port_addresses(network_info) - {arq.address for arq in listed}:
            raise DeviceUnavailable("no accelerator request holds the device of one of its ports")
        if not _profile(instance):
            return []
        arqs = _of_flavor(instance, network_info, listed)
        if not arqs:
            raise DeviceUnavailable(f"it has no accelerator requests for the device profile {_profile(instance)}")
        if _ARQ_COUNT not in instance.system_metadata:  # the stock driver spawned it
            require_covered(self._placement.accelerators_owed(self._placement.allocations_of(instance.uuid)), listed)
        elif len(arqs) < (count := int(instance.system_metadata[_ARQ_COUNT])):
            raise DeviceUnavailable(f"only {len(arqs)} of its {count} accelerator requests are left")
        for arq in of_type(arqs, "MDEV"):
            self._arq_mdevs.add(arq.handle_uuid)
            mdevs.ensure(self.sysfs, arq)
        return arqs

    # Keeping Nova's own mdevs apart

    def _asks_for_nova_mdevs(self, instance: Any) -> bool:
        classes = {"VGPU", *self._get_supported_mdev_resource_classes()}
        return any(
            key.startswith("resources") and key.rpartition(":")[2] in classes for key in instance.flavor.extra_specs
        )

    def _vgpu_allocations(self, allocations: Allocations, *args: Any, **kwargs: Any) -> Allocations:
        found = super()._vgpu_allocations(allocations, *args, **kwargs)
        return {uuid: each for uuid, each in found.items() if not self._placement.is_accelerator(uuid, each)}

    def _get_mediated_devices(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        # Nova counts these, and hands out any that is in no guest's XML, as ours is during a reboot.
        return [mdev for mdev in super()._get_mediated_devices(*args, **kwargs) if mdev["uuid"] not in self._arq_mdevs]


def _profile(instance: Any) -> str | None:
    name: str | None = instance.flavor.extra_specs.get("accel:device_profile")
    return name


def _port_addresses(network_info: Any) -> set[str]:
    ports = [vif for vif in network_info or () if vif["vnic_type"] in network_model.VNIC_TYPES_ACCELERATOR]
    return {(vif["profile"] or {}).get("pci_slot", "") for vif in ports}


def _of_flavor(instance: Any, network_info: Any, arqs: list[Arq]) -> list[Arq]:
    """Leave out the ARQs of ports. Nova plugs those itself, with the port's MAC address and VLAN."""
    ports = _port_addresses(network_info)
    return [arq for arq in arqs if arq.profile == _profile(instance) and arq.address not in ports]
