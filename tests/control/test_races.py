"""Two things at once, in the one order that random histories are unlikely to find."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from accelsvc.clients.nova import Nova
from accelsvc.clients.placement import Placement
from accelsvc.conductor import applier, reaper, reported_devices
from accelsvc.db import devices, engine, tables
from accelsvc.model.errors import Unavailable
from tests.support import hardware

SERVERS = ["mysql", "postgresql"]  # SQLite lets only one transaction write at a time
VGPU = {"resources:VGPU": "1"}


@pytest.mark.parametrize("backend", SERVERS)
def test_a_device_that_returns_just_as_it_is_forgotten_is_kept(make_rig, monkeypatch, backend):
    rig, retire, store = make_rig(backend), applier.retire, reported_devices.store
    host, decided, report_has_read = rig.host(hardware.card()), threading.Event(), threading.Event()
    host.report()
    rig.pass_time(86401)

    def retire_then_wait(*arguments):
        retire(*arguments)
        decided.set()
        report_has_read.wait(60)

    def wait_then_store(*arguments):
        report_has_read.set()
        wait([forgetting], 1)  # in vain, if the report holds it up as it should
        return store(*arguments)

    monkeypatch.setattr(applier, "retire", retire_then_wait)
    monkeypatch.setattr(reported_devices, "store", wait_then_store)
    with ThreadPoolExecutor(1) as pool:
        forgetting = pool.submit(rig.settle)
        assert decided.wait(60)
        host.report(hardware.card(), settle=False)
        forgetting.result()
    host.beat()
    assert (host.device()["health"], host.free()) == ("ok", {"CUSTOM_PCI": 1})


def test_the_old_type_does_not_come_back_if_the_pass_that_changed_it_was_cut_off(make_rig, monkeypatch):
    rig, record = make_rig(), applier._record
    host = rig.host(hardware.t4(gigabytes=2))

    def fail_once_published(*arguments):
        if "CUSTOM_NVIDIA_1EB8_T4_8Q" in host.traits():
            raise Unavailable("the database is not answering")
        record(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(applier, "_record", fail_once_published)
        host.report(hardware.t4(gigabytes=8))
    host.boot(VGPU)
    assert host.traits() == {"OWNER_CYBORG", "CUSTOM_NVIDIA_1EB8_T4_8Q"}


@pytest.mark.parametrize("backend", SERVERS)
def test_a_controller_that_goes_silent_in_a_transaction_does_not_keep_its_locks(make_rig, monkeypatch, backend):
    """As after a power cut, which closes no connection."""
    rig = make_rig(backend)
    host = rig.host(hardware.t4())
    instance, (device,) = host.boot(VGPU), rig.sql(tables.devices.select())
    monkeypatch.setattr(engine, "IDLE_TRANSACTION_SECONDS", 1)
    silent = make_rig(backend).db.engine.connect()
    silent.exec_driver_sql("BEGIN")
    devices.lock(silent, [device.id])
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(rig.nova.release, instance).result(15)
        finally:
            silent.invalidate()
    assert rig.nova.arqs_of(instance) == []


def test_a_server_that_nova_always_fails_on_does_not_shield_the_leaks_after_it(make_rig, nova):
    rig = make_rig()
    host = rig.host(hardware.t4())
    unknowable, moved = host.boot(VGPU, allocate=False), host.boot(VGPU, allocate=False)
    nova.servers[unknowable] = 500
    nova.put(moved, "another host")
    for _ in range(2):
        rig.pass_time(31)
        reaper.Reaper(rig.conf, rig.db, Placement(rig.conf), Nova(rig.conf), rig.notifier).reap()
    assert [len(rig.nova.arqs_of(instance)) for instance in (unknowable, moved)] == [1, 0]


def test_a_provider_that_another_conductor_has_just_retired_is_no_problem(make_rig, monkeypatch):
    rig, of_host = make_rig(), devices.of_host
    host = rig.host(hardware.card())
    host.report()
    rig.pass_time(86401)

    def overtaken(*arguments):
        monkeypatch.setattr(devices, "of_host", of_host)
        rig.settle()
        return of_host(*arguments)

    monkeypatch.setattr(devices, "of_host", overtaken)
    rig.settle()
    rig.settle()
    assert (host.view()["problems"], rig.placement.children(host.root)) == ([], {})
