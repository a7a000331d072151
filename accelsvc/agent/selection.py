"""Which rule takes which device. It reads nothing, and knows no driver."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from accelsvc.drivers.base import Candidate
from accelsvc.model.rules import Match, Rule, fits


@dataclass(slots=True)
class Choice:
    """What the rules decide about one device."""

    address: str
    driver: str
    rule: Rule | None = None  # none: only an exclude matches the device
    selected: list[Candidate] = field(default_factory=list)
    excluded: dict[str, Rule] = field(default_factory=dict)  # the device or parts of it, by address
    # Parts that a later rule wanted. A device is offered in one way only.
    contested: dict[str, Rule] = field(default_factory=dict)


def matches(match: Match, candidate: Candidate) -> bool:
    if candidate.only_by_name and not is_named(match, candidate):
        return False
    return (
        (not match.vendor_id or candidate.vendor_id in match.vendor_id)
        and (not match.product_id or candidate.product_id in match.product_id)
        and (not match.pci_class or candidate.pci_class.startswith(match.pci_class))
        and (not match.address or (bool(candidate.address) and fits(candidate.address.lower(), match.address)))
        and (not match.parent or (bool(candidate.parent) and fits(candidate.parent.lower(), match.parent)))
    )


def is_named(match: Match, candidate: Candidate) -> bool:
    """Whether the match gives its exact address, parent or product id, and not only a glob or a class."""
    return (
        candidate.address.lower() in match.address
        or candidate.parent.lower() in match.parent
        or candidate.product_id in match.product_id
    )


def near_misses(rules: Sequence[Rule], host: str) -> list[str]:
    """A problem for each rule that is passed over only because it spells the host with more or less of its domain."""
    return [
        f"rule {rule.number} is not applied: this host is {host}, and `hosts` gives more or less of its domain"
        for rule in rules
        if rule.may_mean(host) and not rule.serves(host)
    ]


def choose(rules: Sequence[Rule], found: Mapping[str, Sequence[Candidate]], failed: Collection[str]) -> list[Choice]:
    """Give each device to the first rule that matches it or a part of it. `found` has each driver's candidates.

    A rule whose driver has `failed` is matched against the other drivers' candidates, so that its devices
    do not fall to a later rule.
    """
    devices: dict[str, list[tuple[str, Candidate]]] = defaultdict(list)
    for driver, candidates in found.items():
        for candidate in candidates:
            devices[candidate.device_address].append((driver, candidate))
    choices = (_choose(address, seen, rules, failed) for address, seen in sorted(devices.items()))
    return [choice for choice in choices if choice]


def _choose(
    address: str, seen: list[tuple[str, Candidate]], rules: Sequence[Rule], failed: Collection[str]
) -> Choice | None:
    choice, worth_showing = Choice(address, seen[0][0]), False
    for rule in rules:
        any_driver = not rule.driver or (rule.driver in failed and rule.match != Match())
        hits = [c for driver, c in seen if (any_driver or driver == rule.driver) and matches(rule.match, c)]
        if not hits:
            continue
        if choice.rule:
            taken = {candidate.address for candidate in choice.selected} | {"", *choice.excluded}
            if rule.driver == choice.driver and not rule.exclude:
                choice.contested = {c.address: rule for c in hits if c.address not in taken} | choice.contested
        elif rule.exclude:
            choice.excluded = {candidate.address: rule for candidate in hits} | choice.excluded
            worth_showing |= any(c.accelerator or is_named(rule.match, c) for c in hits if c.address == address)
        else:
            choice.driver, choice.rule, choice.selected = rule.driver, rule, hits
    return choice if choice.rule or worth_showing else None
