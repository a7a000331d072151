"""The grammar of devices.yaml. `python -m accelsvc.agent.devicefile` prints its JSON Schema."""

import json
import re
from pathlib import Path
from typing import Any

from accelsvc.agent import yamltext
from accelsvc.agent.shapes import Flag, Number, Record, Remark, Schema, Some, Table, Text, within
from accelsvc.agent.yamltext import Node, Wrong
from accelsvc.drivers import registry
from accelsvc.drivers.base import Misconfigured
from accelsvc.model import names, pci
from accelsvc.model.errors import ConfigError
from accelsvc.model.inventory import MAX_PLACES
from accelsvc.model.rules import Cost, Match, MigProfile, PoolRule, Rule, nearest

MAX_BYTES = 4 * 2**20
_MIG_SLOTS = 16
_AMOUNT = Number(1, 2**31 - 1)
_KEYS_OF_AN_EXCLUDE = {"exclude", "reason", "hosts", "match", "driver"}
_KEYS_OF_SOME_DRIVERS = {"type", "split", "pool", "geometry", "physical_network", "managed", "unmanaged", "options"}
_CLASSES_OF_SERVERS = ("VCPU", "PCPU", "MEMORY_MB", "DISK_GB")


def parse(source: bytes | str, name: str = "devices.yaml") -> tuple[Rule, ...]:
    """Raises `ConfigError` with one line: the file, the rule and the cause."""
    if len(source) > MAX_BYTES:
        raise ConfigError(f"{name}: larger than {MAX_BYTES // 2**20} MiB")
    try:
        document = yamltext.parse(source)
        if document.value is None:
            raise Wrong(1, "the file is empty; to offer nothing, write `devices: []`")
        rules: tuple[Rule, ...] = _FILE.read(document)["devices"]
    except Wrong as wrong:
        cause = re.sub(r"^devices: (?=rule \d)", "", wrong.cause)
        raise ConfigError(f"{name}: line {wrong.line}: {cause}") from None
    return rules


def load(path: Path | str) -> tuple[Rule, ...]:
    if (source := read(path)) is None:
        raise ConfigError(f"{path}: no such file")
    return parse(source, str(path))


def read(path: Path | str) -> bytes | None:
    """None if there is no such file. Reads just enough of a large one to refuse it."""
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def schema() -> Schema:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "devices.yaml"} | _FILE.schema()


def _one_name(text: str) -> str:
    if not re.fullmatch(r"[\w.:*?!\[\]-]+", text, re.ASCII):
        raise ValueError(f"{text!r} is not one name or glob; write several as a list, [a, b]")
    return text.lower()


def _device_name(text: str) -> str:
    return pci.device_name(_one_name(text))


def _trait(text: str) -> str:
    name = text.upper()
    if name in names.NOVA_TRAITS:
        raise ValueError(f"{name} would make Nova take the provider for its own")
    if not names.is_trait(name):
        raise ValueError(f"{text!r} is not a standard trait; did you mean {_as_custom(name)}?")
    return name


def _resource_class(text: str) -> str:
    name = text.upper()
    if name in (names.SHARE, *names.CAPACITY_CLASSES):
        raise ValueError(f"{name} is for pools, which get it by themselves")
    if name in _CLASSES_OF_SERVERS:
        raise ValueError(f"Nova would place ordinary servers on a provider of {name}")
    if not names.is_resource_class(name):
        raise ValueError(f"{text!r} is not a standard resource class; did you mean {_as_custom(name)}?")
    return name


def _as_custom(name: str) -> str:
    return names.custom(name.removeprefix("CUSTOM_") or "NAME")


def _mig_profile_name(text: str) -> str:
    if not re.fullmatch(r"\dg\.\d+gb", text.lower()):
        raise ValueError(f"{text!r} is not a MIG profile such as 1g.18gb")
    return text.lower()


def _match(**fields: tuple[str, ...]) -> Match:
    return Match(pci_class=fields.pop("class", ()), **fields)


_TYPE = Text(numeric=True)
_MATCH = Record(
    {
        "address": (Some(Text(_device_name, numeric=True)), "PCI addresses, or globs of them."),
        "vendor_id": (Some(Text(pci.device_id, numeric=True)), "Four hex digits."),
        "product_id": (Some(Text(pci.device_id, numeric=True)), "Four hex digits."),
        "class": (Some(Text(pci.device_class, numeric=True)), "A PCI class code, or its first digits."),
        "parent": (Some(Text(_device_name, numeric=True)), "An mdev parent's name, or the PF of VFs."),
    },
    _match,
)
_COST = {"memory_mb": (_AMOUNT, "Memory in MB."), "millicores": (_AMOUNT, "Compute, in thousandths.")}
_POOL = Record(
    {
        "types": (
            Table(_TYPE, Record(_COST, Cost, required=("memory_mb",)), default=Cost()),
            "The types to hand out. Where sysfs gives no sizes, each with its cost.",
        ),
        **_COST,
    },
    PoolRule,
    required=("types",),
)
_MIG_PROFILE = Record(
    {
        "starts": (Some(Number(0, _MIG_SLOTS - 1)), "The slots at which an instance may start."),
        "width": (Number(1, _MIG_SLOTS), "The slots that it takes."),
    },
    MigProfile,
    required=("starts", "width"),
)
_RULE = Record(
    {
        "driver": (Text(str.lower), "nvidia, mdev, pci, fake, or a driver of another package."),
        "exclude": (Flag(), "Withhold what matches from all later rules."),
        "reason": (Remark(), "Why it is excluded."),
        "hosts": (Some(Text(_one_name, numeric=True)), "Globs of [DEFAULT] host. By default, every host."),
        "match": (_MATCH, "Which devices. Every key that is given must fit."),
        "type": (_TYPE, "The id or name of the one mdev or vGPU type to offer."),
        "split": (Table(_TYPE, Number(1, MAX_PLACES)), "Fixed counts of several types."),
        "pool": (_POOL, "Types that are sized on demand."),
        "geometry": (Table(Text(_mig_profile_name), _MIG_PROFILE), "MIG profiles that are not built in."),
        "count": (Number(1, MAX_PLACES), "Offer at most this many of each device."),
        "resource_class": (Text(_resource_class), "Replaces the driver's resource class."),
        "traits": (Some(Text(_trait), may_be_empty=True), "Published besides the driver's traits."),
        "physical_network": (Text(numeric=True), "For Neutron ports. Also published as a trait."),
        "one_time_use": (Flag(), "Withhold a place after each guest, until an operator clears it."),
        "managed": (Flag(), "False if libvirt must not rebind the function. It must then be on a VFIO driver."),
        "unmanaged": (Flag(), "This host's Nova attaches unmanaged functions, though it lacks accelsvc's driver."),
        "options": (Table(Text(), Text(numeric=True)), "Settings for a driver of another package."),
    }
)


class _Rules:
    def read(self, node: Node) -> tuple[Rule, ...]:
        if node.value is None:
            raise Wrong(node.line, "has no rules; to offer nothing, write `devices: []`")
        installed, rules = registry.names(), []
        for number, entry in enumerate(node.value if isinstance(node.value, list) else [node], 1):
            with within(f"rule {number}"):
                try:
                    rules.append(_rule(number, _RULE.read(entry), installed))
                except Misconfigured as error:
                    raise Wrong(entry.line, str(error)) from None
        return tuple(rules)

    def schema(self) -> Schema:
        return Some(_RULE, may_be_empty=True).schema()


_FILE = Record(
    {
        "version": (Number(1, 1), "The version of this format."),
        "devices": (_Rules(), "The first rule that matches a device takes it."),
    },
    required=("devices",),
)


def _rule(number: int, values: dict[str, Any], installed: list[str]) -> Rule:
    rule = Rule(number, **values)
    given = {key for key, value in values.items() if value != getattr(Rule(), key)}
    if rule.driver and rule.driver not in installed:
        raise Misconfigured(f"unknown driver {rule.driver!r}; {nearest(rule.driver, installed)}")
    if rule.exclude:
        if extra := sorted(given - _KEYS_OF_AN_EXCLUDE):
            raise Misconfigured(f"an exclude offers nothing, so it cannot have {extra[0]}")
        return rule
    if not rule.driver:
        raise Misconfigured("needs a driver, or exclude: true")
    if len(ways := sorted(given & {"type", "split", "pool"})) > 1:
        raise Misconfigured(f"has both {ways[0]} and {ways[1]}; give only one")
    if rule.split and rule.count:
        raise Misconfigured("a split has its own counts; leave count out")
    if rule.pool:
        _check_pool(rule, rule.pool)
    try:
        driver = registry.load(rule.driver)
    except Exception:
        return rule  # a driver that does not load must not hide the others; the scan reports it
    if extra := sorted(given & _KEYS_OF_SOME_DRIVERS - driver.keys):
        raise Misconfigured(f"the {rule.driver} driver takes no {extra[0]}")
    try:
        driver.check(rule)
    except Misconfigured:
        raise
    except Exception as error:
        raise Misconfigured(f"the {rule.driver} driver failed to check it: {error!r}") from error
    return rule


def _check_pool(rule: Rule, pool: PoolRule) -> None:
    if rule.resource_class:
        raise Misconfigured(f"a pool's resource class is always {names.SHARE}")
    priced: dict[Cost, str] = {}
    for name, cost in pool.types.items():
        if bool(cost.memory_mb) != bool(pool.memory_mb) or bool(cost.millicores) != bool(pool.millicores):
            raise Misconfigured(f"pool: {name}: give memory_mb, and millicores if any, for the pool and each type")
        if cost.memory_mb > pool.memory_mb or cost.millicores > pool.millicores:
            raise Misconfigured(f"pool: {name} costs more than the whole pool")
        if cost.memory_mb and (twin := priced.setdefault(cost, name)) != name:
            raise Misconfigured(f"pool: {twin} and {name} cost the same, so a profile could not choose")


if __name__ == "__main__":
    print(json.dumps(schema(), indent=2))
