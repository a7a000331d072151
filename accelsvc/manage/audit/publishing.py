"""Whether Placement shows a host as the reconciler would make it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace

from accelsvc.conductor.tree import Tree
from accelsvc.manage.audit.findings import Finding
from accelsvc.model import providers
from accelsvc.model.records import Deployable, Inventory, Provider, StoredDevice

RECONCILE = "audit --fix, or wait for the conductor. If it stays, `openstack accelerator host show` has the cause."


@dataclass(frozen=True, slots=True)
class Supply:
    """What a provider serves when it is empty and enabled."""

    totals: frozenset[tuple[str, int]]
    traits: frozenset[str]


@dataclass
class Published:
    findings: list[Finding] = field(default_factory=list)
    actual: dict[str, tuple[Deployable, Provider]] = field(default_factory=dict)  # by UUID; of those that exist


def compare(host: str, tree: Tree, stored: list[StoredDevice]) -> Published:
    result = Published()
    rivals = tree.rivals({deployable.rp_uuid for device in stored for deployable in device.deployables})
    for device in stored:
        device = replace(device, blocked=providers.rivalry(tree.root.name, device.facts, rivals))
        if device.blocked and device.facts.is_present:
            difference, _, remedy = device.blocked.rpartition(": ")
            result.findings.append(Finding(host, "rival-provider", device.facts.address, difference, remedy))
        for deployable in device.deployables:
            name, actual = providers.name(tree.root.name, device, deployable), tree.read(deployable)
            traits = providers.traits(device, deployable, actual or Provider())
            stocks = providers.inventories(device, deployable, actual or Provider())
            if actual is None:
                differences = {"missing-provider": f"Placement has no provider {deployable.rp_uuid} on this host"}
            else:
                result.actual[deployable.rp_uuid] = deployable, actual
                node = tree.children[deployable.rp_uuid]
                in_place = (node.name, node.parent_provider_uuid) == (name, tree.root.uuid)
                differences = {
                    "misplaced-provider": "" if in_place else f"it is named {node.name}, or is not under the root",
                    "traits": "; ".join(_trait_changes(actual.traits, traits)),
                    "inventory": "; ".join(_stock_changes(actual.inventories, stocks)),
                }
            result.findings += [
                Finding(host, kind, name, text, RECONCILE, fixable=True) for kind, text in differences.items() if text
            ]
    return result


def supplies(stored: list[StoredDevice], actual: Mapping[str, tuple[Deployable, Provider]]) -> frozenset[Supply]:
    found = set()
    for device in stored:
        for deployable in filter(device.still_offers, device.deployables):
            _, provider = actual.get(deployable.rp_uuid, (deployable, Provider()))
            stocks = providers.inventories(device, deployable, Provider())
            totals = frozenset((name, stock.total) for name, stock in stocks.items())
            found.add(Supply(totals, providers.traits(device, deployable, provider)))
    return frozenset(found)


def _trait_changes(actual: frozenset[str], wanted: frozenset[str]) -> Iterator[str]:
    for relation, traits in (("lacks", wanted - actual), ("should not have", actual - wanted)):
        if traits:
            yield f"it {relation} {', '.join(sorted(traits))}"


def _stock_changes(actual: Mapping[str, Inventory], wanted: Mapping[str, Inventory]) -> Iterator[str]:
    for name in sorted(actual.keys() | wanted.keys()):
        if name not in actual or name not in wanted:
            yield f"it {'lacks' if name in wanted else 'should not have'} {name}"
            continue
        for key, value in asdict(actual[name]).items():
            if value != (right := getattr(wanted[name], key)):
                yield f"{name} has {key} {value}, not {right}"
