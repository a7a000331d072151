"""Puts a host's reconcile plan into words: whatever it would change in Placement is a difference."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from accelsvc.manage.audit.findings import Finding
from accelsvc.model.host import Host
from accelsvc.model.obstacles import Obstacle, ObstacleKind
from accelsvc.model.placement import Inventory, Node
from accelsvc.model.reconcile_plan import ProviderPlan, ReconcilePlan

RECONCILE = "audit --fix, or wait for the conductor. If it stays, `openstack accelerator host show` has the cause."
_KINDS = {
    ObstacleKind.CONTESTED_ROOT: "contested-root",
    ObstacleKind.HELD_THROUGH_ANOTHER: "held-through-another",
    ObstacleKind.NOVA_CONFLICT: "rival-provider",
    ObstacleKind.NOVA_CANNOT_ATTACH: "nova-cannot-attach",
}


@dataclass(frozen=True, slots=True)
class Supply:
    """What a provider serves when it is empty and enabled."""

    totals: frozenset[tuple[str, int]]
    traits: frozenset[str]


def findings(host: str, root: Node, plan: ReconcilePlan) -> Iterator[Finding]:
    for device in plan.devices:
        if device.obstacle and device.device.facts.is_present:
            yield obstacle(host, device.device.facts.address, device.obstacle)
        for provider in device.providers:
            for kind, text in _differences(provider, root).items():
                if text:
                    yield Finding(host, kind, provider.name, text, RECONCILE, fixable=True)


def obstacle(host: str, subject: str, found: Obstacle) -> Finding:
    return Finding(host, _KINDS[found.kind], subject, found.cause, found.remedy)


def missing_root(host: Host) -> Finding:
    remedy = (
        "Start nova-compute there, or set [agent] resource_provider_name. "
        f"If the host is gone for good: openstack accelerator host delete {host.name}"
    )
    return Finding(
        host.name, "missing-root", " or ".join(host.root_names), "Placement has no root provider of this name", remedy
    )


def supplies(plan: ReconcilePlan) -> frozenset[Supply]:
    return frozenset(
        Supply(frozenset((name, inventory.total) for name, inventory in provider.inventories.items()), provider.traits)
        for device in plan.devices
        for provider in device.providers
        if device.device.still_offers(provider.deployable)
    )


def _differences(plan: ProviderPlan, root: Node) -> dict[str, str]:
    """By kind. An empty text is no difference."""
    if plan.node is None:
        return {"missing-provider": f"Placement has no provider {plan.deployable.rp_uuid} on this host"}
    return {
        "misplaced-provider": f"it is named {plan.node.name}, or is not under the root" * plan.is_misplaced(root),
        "traits": "; ".join(_trait_changes(plan.actual.traits, plan.traits)),
        "inventory": "; ".join(_inventory_changes(plan.actual.inventories, plan.inventories)),
    }


def _trait_changes(actual: frozenset[str], wanted: frozenset[str]) -> Iterator[str]:
    for relation, traits in (("lacks", wanted - actual), ("should not have", actual - wanted)):
        if traits:
            yield f"it {relation} {', '.join(sorted(traits))}"


def _inventory_changes(actual: Mapping[str, Inventory], wanted: Mapping[str, Inventory]) -> Iterator[str]:
    for name in sorted(actual.keys() | wanted.keys()):
        if name not in actual or name not in wanted:
            yield f"it {'lacks' if name in wanted else 'should not have'} {name}"
            continue
        for key, value in asdict(actual[name]).items():
            if value != (right := getattr(wanted[name], key)):
                yield f"{name} has {key} {value}, not {right}"
