from cloud import Cloud, Host  # isort: skip  # first, for eventlet

import nova.conf
import pytest
from keystoneauth1.exceptions import ConnectFailure
from nova.scheduler.client.report import SchedulerReportClient

from standins import Sysfs


@pytest.fixture(scope="session")
def cloud():
    cloud = Cloud()
    cloud.setUp()
    yield cloud
    cloud.doCleanups()


@pytest.fixture
def configure(cloud):
    """Set options of nova.conf for one test."""
    changed = []

    def configure(group=None, **options):
        changed.extend((name, (nova.conf.CONF[group] if group else nova.conf.CONF)[name], group) for name in options)
        cloud.flags(group=group, **options)

    yield configure
    for name, value, group in reversed(changed):
        nova.conf.CONF.set_override(name, value, group)


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    sysfs = Sysfs(tmp_path / "sysfs")
    sysfs.add_parent("mtty", "mtty-1", "mtty-2")
    sysfs.add_parent("mdpy", "mdpy-vga")
    sysfs.add_parent("0000:3b:00.0", "nvidia-11")
    sysfs.add_parent("0000:af:00.0", "nvidia-11")
    monkeypatch.setattr("nova.virt.accelsvc.LibvirtDriver.sysfs", sysfs.root)
    monkeypatch.setattr("nova.privsep.path.writefile", sysfs.write)
    monkeypatch.setattr("nova.virt.accelsvc._RETRY_SECONDS", 0.1)
    return sysfs


@pytest.fixture
def unreadable_traits(monkeypatch):
    """Fails the driver's requests for a provider's traits, and lists them. Nova's own carry a request id."""
    failed, get = [], SchedulerReportClient.get

    def failing_get(client, url, **kwargs):
        if url.endswith("/traits") and "global_request_id" not in kwargs:
            failed.append(url)
            raise ConnectFailure
        return get(client, url, **kwargs)

    monkeypatch.setattr(SchedulerReportClient, "get", failing_get)
    return failed


@pytest.fixture
def start_host(cloud, sysfs):
    hosts = []

    def start_host(**kwargs):
        hosts.append(Host(cloud, sysfs, **kwargs))
        return hosts[-1]

    yield start_host
    cloud.accelerators.errors.clear()
    for host in hosts:
        host.service.kill()
        del cloud.computes[host.name]


@pytest.fixture
def host(start_host):
    return start_host()
