"""What a later release, an outside driver, a wrong clock or a restored Placement leaves behind."""

import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa

from accelsvc.clients.nova import Nova
from accelsvc.clients.placement import Placement
from accelsvc.common import clock
from accelsvc.conductor.reaper import Reaper
from accelsvc.db import tables, worklist
from accelsvc.model.inventory import Pool, Size
from tests.support import hardware
from tests.support.rig import Host

VGPU, PCI = {"resources:VGPU": "1"}, {"resources:CUSTOM_PCI": "1"}
READS = ("devices", "capacity", "metrics", "usage", "hosts", "accelerator_requests")


def assert_every_read_works(rig, host):
    for path in (*READS, *(f"devices/{device['uuid']}/explanation" for device in host.devices())):
        assert rig.admin("GET", f"/v2/{path}").status == 200, path


def test_a_binding_in_an_unknown_state_holds_its_place_whatever_happens(rig):
    host = rig.host(hardware.t4(gigabytes=8))
    instance = host.boot(VGPU)
    rig.sql(sa.text("UPDATE bindings SET state = 'migrating'"))
    assert_every_read_works(rig, host)
    host.delete(instance)
    rig.admin.ok("POST", f"/v2/devices/{host.device()['uuid']}/clear", {"force": True})
    assert rig.admin("DELETE", f"/v2/hosts/{host.name}").code == "accelerator.host.in_use"
    assert host.beat().cleanups == ()
    assert "later release" in host.device()["reason"]
    assert host.free() == {"VGPU": 1}
    assert [host.try_boot(VGPU, allocate=False)[1].status for _ in range(2)] == [202, 409]
    assert "migrating" in {row.state for row in rig.sql(sa.text("SELECT state FROM bindings"))}


def test_a_device_of_an_unknown_health_is_withheld(make_rig):
    rig = make_rig()
    host = rig.host(hardware.card())
    rig.sql(sa.text("""UPDATE devices SET health = 'resting', facts = replace(facts, '"ok"', '"resting"')"""))
    assert_every_read_works(rig, host)
    assert host.try_boot(PCI, allocate=False)[1].status == 409


@pytest.mark.parametrize("sizes", [[Size("free", memory_mb=0, max_count=4)], []], ids=["no memory", "no sizes"])
def test_a_pool_that_cannot_be_counted_breaks_nothing_else(make_rig, sizes):
    rig, good = make_rig(), hardware.t4_pool()
    bad = hardware.with_offer(good, pool=Pool(16384), sizes=tuple(sizes))
    host = rig.host(hardware.card(), bad)
    assert [device["address"] for device in host.devices()] == ["0000:5e:00.0"]
    assert bad.address in host.view()["problems"][0]

    # As a release without the check stored it.
    host.report(hardware.card(), good)
    rig.sql(tables.devices.update().where(tables.devices.c.address == bad.address).values(facts=bad))
    rig.sql(
        tables.deployables.update().where(tables.deployables.c.name.endswith(bad.address)).values(offer=bad.offers[0])
    )
    rig.verify()
    assert_every_read_works(rig, host)
    assert host.view()["problems"] == []
    assert not any(host.free(1).values())
    assert host.free(0) == {"CUSTOM_PCI": 1}


def test_an_outside_drivers_trait_stays_under_a_guest_and_goes_after_it(make_rig):
    rig = make_rig()
    host = rig.host(hardware.with_offer(hardware.fake(), traits=("CUSTOM_SHELF_V1",), extra_traits=("CUSTOM_LAB",)))
    instance = host.boot({"resources:FPGA": "1"})
    host.report(hardware.with_offer(hardware.fake(), traits=("CUSTOM_SHELF_V2",)))
    rig.verify()
    assert host.traits() == {"OWNER_CYBORG", "CUSTOM_SHELF_V1", "CUSTOM_SHELF_V2"}
    host.delete(instance)
    assert host.traits() == {"OWNER_CYBORG", "CUSTOM_SHELF_V2"}


def test_an_outside_drivers_type_trait_goes_with_its_type(make_rig):
    rig = make_rig()
    host = rig.host(hardware.with_offer(hardware.t4(), traits=("CUSTOM_SHELF_SMALL",)))
    host.report(hardware.with_offer(hardware.t4(gigabytes=8), traits=("CUSTOM_SHELF_LARGE",)))
    host.boot(VGPU)
    assert host.traits() == {"OWNER_CYBORG", "CUSTOM_SHELF_LARGE"}


@pytest.fixture
def fast_clock(monkeypatch):
    @contextmanager
    def an_hour_ahead(real=clock.now):
        with monkeypatch.context() as patch:
            patch.setattr(clock, "now", lambda: real() + timedelta(hours=1))
            yield

    return an_hour_ahead


def reconcile_what_is_due(rig):
    """Unlike `rig.settle`, this respects leases and pauses."""
    for host_id in rig.db.run(worklist.due, 100, rig.conf.conductor.verify_interval):
        rig.reconciler.converge(host_id)


def test_a_pass_under_a_fast_clock_delays_neither_changes_nor_verification(rig, fast_clock):
    host = rig.host(hardware.t4(), hardware.card())
    with fast_clock():
        reconcile_what_is_due(rig)
    rig.admin.ok("POST", f"/v2/devices/{host.devices()[0]['uuid']}/disable")
    rig.placement.ok("DELETE", f"/resource_providers/{host.provider(1)}/inventories")
    reconcile_what_is_due(rig)
    assert [host.free(index) for index in range(2)] == [{"VGPU": 0}, {"CUSTOM_PCI": 1}]
    assert rig.db.run(worklist.due, 100, rig.conf.conductor.verify_interval) == []


def test_a_report_under_a_fast_clock_does_not_shut_out_the_rebooted_host(make_rig, fast_clock):
    rig = make_rig()
    host = rig.host(hardware.card())
    with fast_clock():
        host.beat(settle=False)
    assert host.view()["state"] == "down"
    assert Host(rig, host.name, "boot-2").report(hardware.card()).refusal is None
    assert host.view()["state"] == "up"


def test_a_fast_clock_neither_keeps_a_dirty_place_on_offer_nor_a_leak_from_the_reaper(make_rig, fast_clock, nova):
    rig = make_rig()
    host = rig.host(hardware.card(), hardware.t4())
    instance = host.boot(PCI)
    with fast_clock():
        rig.nova.release(instance)
    rig.placement.deallocate(instance)
    rig.settle()
    assert host.free(0) == {"CUSTOM_PCI": 0}
    assert rig.admin.get(f"/v2/usage?instance={instance}")["usage"][0]["seconds"] >= 0

    leaked, _ = host.try_boot(VGPU, index=1, allocate=False)
    nova.put(leaked, "another host")
    with fast_clock():
        rig.settle()
    Reaper(rig.conf, rig.db, Placement(rig.conf), Nova(rig.conf), rig.notifier).reap()
    assert rig.nova.arqs_of(leaked) == []


@pytest.fixture
def back_up_placement(placement_database):
    """Returns the function that restores it."""

    def back_up():
        copy = sqlite3.connect(":memory:")
        with closing(sqlite3.connect(placement_database)) as live:
            live.backup(copy)

        def restore():
            with closing(copy), closing(sqlite3.connect(placement_database)) as live:
                copy.backup(live)

        return restore

    return back_up


def generation(rig, host):
    return rig.placement.get(f"/resource_providers/{host.provider()}")["generation"]


def test_a_drain_returns_after_a_restore_of_placement_that_its_generation_hides(make_rig, back_up_placement):
    rig = make_rig()
    host = rig.host(hardware.t4())
    restore = back_up_placement()
    rig.admin.ok("POST", f"/v2/hosts/{host.name}/disable")
    rig.settle()
    remembered = generation(rig, host)
    restore()
    assert rig.placement.allocate(str(uuid4()), {host.provider(): {"VGPU": 1}})
    assert generation(rig, host) == remembered
    rig.verify()
    assert host.free() == {"VGPU": 0}


def test_a_lost_allocation_is_reserved_after_a_restore_that_its_generation_hides(make_rig, back_up_placement):
    rig = make_rig()
    host = rig.host(hardware.t4())
    restore = back_up_placement()
    host.boot(VGPU)
    restore()
    host.boot(VGPU)
    assert host.free() == {"VGPU": 6}


@pytest.mark.parametrize("prompt", ["a day", "rescan"])
def test_any_other_difference_that_a_generation_hides_is_found_in_time(make_rig, back_up_placement, prompt):
    rig, card = make_rig(), hardware.t4()
    host = rig.host(card)
    restore = back_up_placement()
    host.report(replace(card, offers=(replace(card.offers[0], extra_traits=("CUSTOM_LAB",)),)))
    restore()
    rig.placement.set_part(host.provider(), "traits", [*host.traits(), "HW_CPU_X86_AVX"])
    if prompt == "rescan":
        rig.admin.ok("POST", f"/v2/hosts/{host.name}/rescan")
    else:
        rig.pass_time(86401)
    rig.settle()
    assert {"CUSTOM_LAB", "HW_CPU_X86_AVX"} <= host.traits()
