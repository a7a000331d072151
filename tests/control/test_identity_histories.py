"""Random histories of restores, renumberings, swaps, renames and restarts, checked against the cards themselves.

ACCELSVC_TEST_EFFORT=20 runs twenty times as many.
"""

import os
import random
from dataclasses import dataclass, field
from itertools import count

import pytest

from accelsvc.api.handlers import bind
from accelsvc.model.inventory import FileState
from accelsvc.rpc import wire
from tests.support import hardware
from tests.support.client import ARQS
from tests.support.rig import Machine

PCI = {"resources:CUSTOM_PCI": "1"}
STEPS = 45
SERIALS = count()


@dataclass(eq=False)
class Card:
    """A real one. A part of it is 0 for the whole card, or the number of a VF."""

    has_serial: bool
    vfs: int
    one_time: bool
    product: str = "5004"
    serial: int = field(default_factory=lambda: next(SERIALS))
    drained: bool = False
    guests: dict = field(default_factory=dict)  # by part: the server
    dirty: dict = field(default_factory=dict)  # by part: the UUID of the binding that was released
    used: set = field(default_factory=set)  # the parts that one_time_use rules out


class World:
    def __init__(self, rig, state_dir, seed):
        self.rig, self.choose = rig, random.Random(seed)
        # What the hardware lets the agent know of its cards.
        self.serial_share, self.knows_slots = [(1, False), (0, True), (0, False), (0.5, False)][seed % 4]
        self.slots, self.first_bus = [self.new_card() for _ in range(3)], 0x40
        self.host, self.profile = Machine(rig, state_dir, *self.devices()), rig.admin.profile(PCI)
        self.servers, self.backups, self.binds = {}, [], 0

    def new_card(self):
        choose = self.choose
        return Card(choose.random() < self.serial_share, choose.choice([0, 0, 2]), choose.random() < 0.5)

    def address(self, card):
        return f"0000:{self.first_bus + self.slots.index(card):02x}:00.0"

    def describe(self, card):
        facts = hardware.card(
            self.address(card),
            card.product,
            one_time_use=card.one_time,
            serials=(f"pcie:{card.serial}/0",) * card.has_serial,
            location=f"slot {self.slots.index(card)}" * self.knows_slots,
        )
        return hardware.with_offer(hardware.on_vfs(facts, card.vfs), capacity=card.vfs) if card.vfs else facts

    def devices(self):
        return [self.describe(card) for card in self.slots]

    def hardware_at(self, address):
        for card in self.slots:
            for part, place in enumerate(self.describe(card).places, bool(card.vfs)):
                if place.key == address:
                    return card, part
        return None

    def reboot(self):
        self.host.restart(reboot=True)
        assert self.host.report(*self.devices()).refusal is None

    def boot(self, card):
        nova, server = self.rig.nova, f"00000000-0000-4000-8000-{self.choose.getrandbits(48):012x}"
        provider = self.host.provider(self.host.index(self.address(card)))
        if nova.bind(nova.create(self.profile), provider, server, self.host.hostname).status != 202:
            is_fit = not (card.drained or card.guests or card.dirty or card.used)
            assert not (is_fit and self.serial_share == 1 and not self.has_stranded_bindings(card))
            return
        (arq,) = nova.arqs_of(server)
        got, part = self.hardware_at(hardware.address_in(arq))
        taken = {*got.guests, *got.dirty, *got.used}
        assert part not in taken and not (taken and 0 in {part, *taken}), "in use, or not clean"
        assert not got.drained
        got.guests[part], self.servers[server] = server, (got, part, arq)
        self.binds += 1

    def has_stranded_bindings(self, card):
        """A mark from a backup, or the binding of a card that was taken out, may rightly withhold a fit card."""
        held = self.rig.admin.get(f"/v2/devices/{self.host.at(self.address(card))['uuid']}/explanation")
        return held["marks"] or "has the card that was at its address" in (held["device"]["reason"] or "")

    def delete(self, _):
        if self.servers:
            card, part, arq = self.servers.pop(server := self.choose.choice(sorted(self.servers)))
            self.rig.nova.release(server)
            del card.guests[part]
            card.dirty[part] = arq["attach_handle_uuid"]
            card.used |= {part} if card.one_time else set()

    def clean(self, _):
        """The agent cleans whatever is at the place that it is told of."""
        cleanups = self.host.beat().cleanups
        for cleanup in cleanups:
            for card in (card for card in self.slots if self.address(card) == cleanup.address):
                part = 0 if cleanup.place == cleanup.address else 1 + int(cleanup.place[-1])
                assert part not in card.guests, "it would be reset under its guest"
                card.dirty.pop(part, None)
        self.host.reporter.report(self.host.inventory, [wire.TaskResult(cleanup.uuid) for cleanup in cleanups])

    def drain(self, card):
        self.host.act(self.address(card), "disable")
        card.drained = True

    def wipe(self, card):
        """An operator looks at a card that no server has, and lifts its marks."""
        holders = self.rig.admin.get(f"/v2/devices/{self.host.at(self.address(card))['uuid']}/explanation")["holders"]
        if not (card.guests or card.dirty or any(holder["state"] != "spent" for holder in holders)):
            self.host.act(self.address(card), "clear"), self.host.act(self.address(card), "enable")
            card.drained, card.used = False, set()

    def make_one_time(self, card):
        if not card.dirty:
            card.one_time = True
            self.host.report(*self.devices())

    def toggle_vfs(self, card):
        card.vfs = 2 - card.vfs
        self.reboot()

    def reflash(self, card):
        card.product = self.choose.choice(["5004", "5005"])
        self.reboot()

    def renumber(self, _):
        self.first_bus += self.choose.choice([-1, 1, 5])
        self.reboot()

    def swap(self, card):
        """Only serial numbers can show that like cards have changed places, or that one was replaced."""
        other, index = self.choose.choice(self.slots), self.slots.index(card)
        if card.has_serial and other.has_serial and other is not card:
            self.slots[self.slots.index(other)], self.slots[index] = card, other
        elif card.has_serial:
            self.slots[index] = Card(True, card.vfs, card.one_time)
        self.reboot()

    def rename(self, _):
        self.host.restart(name=f"host-{self.choose.getrandbits(48):x}")
        assert self.host.report(*self.devices(), root_names=(self.host.name,)).refusal is None

    def restart_with_a_broken_file(self, card):
        """At worst it has no good rules to go on with, and sees only which PCI functions there are."""
        self.host.restart()
        seen = tuple(device.identity for device in self.devices())
        self.host.report(file_state=FileState.BROKEN, unselected=seen)
        self.delete(card)
        self.check_handles()
        self.host.report(*self.devices())

    def back_up(self, _):
        self.backups.append(self.rig.back_up())

    def restore(self, _):
        self.choose.choice([*self.backups, self.rig.empty])()
        self.backups.clear()
        self.host.restart()
        self.host.miss_a_report()  # the backup may be from before a reboot, which takes no time here
        assert self.host.beat().refusal is None
        self.profile = self.rig.admin.profile(PCI)

    def check_handles(self):
        assert {arq["instance_uuid"] for arq in self.rig.admin.get(f"{ARQS}?bind_state=resolved")["arqs"]} == set(
            self.servers
        )
        for server, (card, part, first) in self.servers.items():
            reply = self.rig.nova("GET", f"{ARQS}?instance={server}")
            if reply.status == 409:
                assert self.serial_share < 1 or card not in self.slots
                continue
            (arq,) = reply.json["arqs"]
            assert [arq[key] for key in ("uuid", "attach_handle_uuid")] == [first["uuid"], first["attach_handle_uuid"]]
            there = self.hardware_at(hardware.address_in(arq))
            assert there in (None, (card, part)), "a handle for other hardware"

    def run(self):
        usual = (
            [self.boot] * 8 + [self.delete, self.clean] * 3 + [self.wipe, self.renumber, self.back_up, self.restore] * 2
        )
        rare = [self.drain, self.make_one_time, self.toggle_vfs, self.reflash, self.swap, self.rename]
        for event in self.choose.choices([*usual, *rare, self.restart_with_a_broken_file], k=STEPS):
            card = self.choose.choice(self.slots)
            print(event.__name__, self.address(card), card)
            event(card)
            self.host.beat()  # the conductor wakes it after each change
            self.check_handles()


@pytest.mark.parametrize("seed", range(16 * int(os.environ.get("ACCELSVC_TEST_EFFORT", 1))))
def test_no_history_gives_a_guest_the_wrong_device(make_rig, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(bind, "CLEANING_WAIT_SECONDS", 0)
    world = World(make_rig(), tmp_path, seed)
    world.run()
    assert world.binds
