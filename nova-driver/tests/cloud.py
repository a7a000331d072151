"""Nova's API, conductor, scheduler and compute manager, and Placement, in this process, on Nova's shipped fixtures."""

from nova.tests.functional.libvirt import base  # isort: skip  # it sets up eventlet, which must come first

import contextlib
import sys
import uuid
import warnings
from pathlib import Path

import fixtures
import nova.conf
import nova.context
import nova.objects
from keystoneauth1 import loading
from lxml import etree
from nova.tests.fixtures import libvirt
from nova.tests.functional.api.client import OpenStackApiException

from standins import AcceleratorApi
from tests.support.waiting import until

OURS, STOCK = "accelsvc.LibvirtDriver", "libvirt.LibvirtDriver"
IMAGE = "155d900f-4e14-4e4c-a73d-069cbf4541e6"  # of Nova's Glance fixture
_ADDRESS_KEYS = ("domain", "bus", "slot", "function")


class Cloud(base.ServersTestBase):
    __test__ = False
    ADMIN_API = True
    microversion = "2.95"

    def runTest(self):
        pass

    def _setup_services(self):
        if (paste := Path(sys.prefix, "etc/nova/api-paste.ini")).exists():  # the default is right for a source tree
            self.flags(group="wsgi", api_paste_config=str(paste))
        super()._setup_services()

    def setUp(self):
        super().setUp()
        warnings.simplefilter("ignore")  # Nova's fixture makes errors of its libraries' deprecations
        self.accelerators = AcceleratorApi()
        url = self.accelerators.url
        self.addCleanup(self.accelerators.shutdown)
        nova.conf.CONF.register_opts(loading.get_auth_plugin_conf_options("v3password"), group="service_user")
        self.flags(group="service_user", auth_type="v3password", auth_url=f"{url}/v3")
        self.flags(group="service_user", user_id="nova", password="secret", project_id="service")
        self.flags(group="cyborg", endpoint_override=f"{url}/v2")
        self.flags(group="quota", instances=-1, cores=-1, ram=-1)
        self.useFixture(fixtures.MonkeyPatch("openstack.proxy.Proxy.get_endpoint", lambda *_, **__: f"{url}/v2"))
        self.useFixture(fixtures.MonkeyPatch("nova.virt.libvirt.utils.file_open", open))
        self.useFixture(fixtures.MonkeyPatch("nova.virt.libvirt.LibvirtDriver._create_image", _create_no_disks))
        for needs_disks in ("_create_images_and_backing", "_get_instance_disk_info_from_config", "snapshot"):
            self.useFixture(fixtures.MockPatch(f"nova.virt.libvirt.LibvirtDriver.{needs_disks}", return_value=[]))
        self.useFixture(fixtures.MonkeyPatch("nova.api.auth.NovaKeystoneContext._create_context", _user_context))
        self.defined = {}  # by server id, the last XML that libvirt was given
        define = libvirt.Connection.defineXML

        def record(connection, xml):
            domain = etree.fromstring(xml)
            self.defined[domain.findtext("uuid")] = domain
            return define(connection, xml)

        self.useFixture(fixtures.MonkeyPatch("nova.tests.fixtures.libvirt.Connection.defineXML", record))


def _create_no_disks(driver, context, instance, *args, **kwargs):
    Path(nova.conf.CONF.instances_path, instance.uuid).mkdir(exist_ok=True)
    return False, False


def _user_context(environ, **kwargs):
    """As the fixture's, but with a token, which tells a user's request from what nova-compute does by itself."""
    user, project = environ["HTTP_X_AUTH_USER"], environ["HTTP_X_AUTH_PROJECT_ID"]
    return nova.context.RequestContext(
        user, project, roles=environ["HTTP_X_ROLES"].split(","), auth_token="t", **kwargs
    )


class Host:
    def __init__(self, cloud, sysfs, driver=OURS, **hardware):
        self.cloud, self.sysfs, self.name = cloud, sysfs, f"host-{uuid.uuid4().hex[:8]}"
        cloud.flags(compute_driver=driver)
        cloud.start_compute(self.name, **hardware)
        self.root = cloud.compute_rp_uuids[self.name]

    @property
    def service(self):
        return self.cloud.computes[self.name]

    def restart(self, driver=OURS):
        self.cloud.flags(compute_driver=driver)
        self.cloud.restart_compute_service(self.name)

    def power_cycle(self, driver=OURS):
        for domain in self.service.driver._get_connection().listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
            domain.destroy()
        self.sysfs.remove_mdevs()
        self.restart(driver)

    def traits(self):
        return self.cloud.placement.get(f"/resource_providers/{self.root}/traits", version="1.6").body["traits"]

    def add_provider(self, resources, traits=(), owner=("OWNER_CYBORG",)):
        """As accelsvc's conductor would make it."""
        provider, placement = str(uuid.uuid4()), self.cloud.placement
        url = f"/resource_providers/{provider}"
        body = {"name": f"{self.name}_{provider}", "uuid": provider, "parent_provider_uuid": self.root}
        placement.post("/resource_providers", body, version="1.20")
        for name in resources:
            placement.put(f"/resource_classes/{name}", None, version="1.7")
        for name in traits:
            placement.put(f"/traits/{name}", None, version="1.7")
        inventories = {name: {"total": amount} for name, amount in resources.items()}
        assert placement.put(f"{url}/inventories", {"resource_provider_generation": 0, "inventories": inventories})
        body = {"resource_provider_generation": 1, "traits": [*owner, *traits]}
        assert placement.put(f"{url}/traits", body, version="1.6").status == 200

    def offer(self, *handles, resources=None, profile=None):
        """Make a device profile that gets these handles here, and return its name."""
        profile, resources = profile or uuid.uuid4().hex, resources or {"PGPU": 1}
        trait = f"CUSTOM_{profile.upper()}"
        self.add_provider(resources, [trait])
        group = {f"resources:{name}": str(amount) for name, amount in resources.items()}
        self.cloud.accelerators.profiles[profile] = (group | {f"trait:{trait}": "required"}, handles)
        return profile

    def boot(self, *handles, resources=None, extra_specs=None, networks="none"):
        specs = {"accel:device_profile": self.offer(*handles, resources=resources)} if handles else {}
        flavor = self.cloud._create_flavor(name=uuid.uuid4().hex, vcpu=1, extra_spec=specs | (extra_specs or {}))
        body = self.cloud._build_server(flavor_id=flavor, networks=networks) | {"host": self.name}
        return Server(self.cloud, self.cloud.api.post_server({"server": body})["id"])


class Server:
    def __init__(self, cloud, server_id):
        self.cloud, self.id = cloud, server_id
        # Nova's fixtures turn casts into calls, so only a build goes on after its request.
        until(self._has_settled, what="the build's end")

    def _has_settled(self):
        return (status := self.status) != "BUILD" and (status != "ERROR" or self.fault)

    def act(self, action, body=None):
        with contextlib.suppress(OpenStackApiException):  # a failure shows in `status` and `fault`
            self.cloud.api.post_server_action(self.id, {action: body})

    def soft_reboot(self):
        self.act("reboot", {"type": "SOFT"})

    def hard_reboot(self):
        self.act("reboot", {"type": "HARD"})

    @property
    def status(self):
        return self.cloud.api.get_server(self.id)["status"]

    @property
    def fault(self):
        context = nova.context.get_admin_context()
        fault = nova.objects.InstanceFault.get_latest_for_instance(context, self.id)
        return fault.message if fault else ""

    @property
    def arqs(self):
        return [arq for arq in self.cloud.accelerators.arqs if arq["instance_uuid"] == self.id]

    @property
    def xml(self):
        return self.cloud.defined.get(self.id)

    def forget_xml(self):
        del self.cloud.defined[self.id]

    @property
    def functions(self):
        """The host's address of each PCI hostdev, in the order of the XML."""
        return [address_of(each) for each in self.xml.iterfind("devices/hostdev[@type='pci']/source/address")]

    @property
    def mdevs(self):
        return self.xml.xpath("devices/hostdev[@type='mdev']/source/address/@uuid")


def address_of(element):
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(element.get(key, "0"), 16) for key in _ADDRESS_KEYS))
