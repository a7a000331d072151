"""What one deployable's provider should show in Placement, given what is stored and what it shows now."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from accelsvc.model import names
from accelsvc.model.binding import Binding, BindingState
from accelsvc.model.devices import Deployable, DeviceState, PublishedDeployable, StoredDevice
from accelsvc.model.free_capacity import free_capacity
from accelsvc.model.inventory import Health
from accelsvc.model.placement import Inventory, Provider


def name(root: str, device: StoredDevice, deployable: PublishedDeployable) -> str:
    if deployable.adopted:
        return deployable.name
    unique = deployable.rp_uuid[:8]
    # A card that has been replaced gives up its provider's name to the card that is now at its address.
    suffix = f"replaced_{unique}" if device.replaced and device.facts.health is Health.MISSING else ""
    full = names.provider_name(root, device.facts.address, deployable.offer.key, suffix)
    return full if len(full) <= names.MAX_PROVIDER_NAME else full[: names.MAX_PROVIDER_NAME - len(unique)] + unique


def guests(device: DeviceState, deployable: Deployable) -> list[Binding]:
    return [binding for binding in device.bound if binding.rp_uuid == deployable.rp_uuid]


def in_use(device: DeviceState, deployable: Deployable, actual: Provider) -> bool:
    return bool(actual.allocations or guests(device, deployable))


def driver_traits(device: DeviceState, deployable: PublishedDeployable, actual: Provider) -> frozenset[str]:
    """Servers were scheduled by these, so a provider that is in use keeps the ones that its driver has dropped."""
    kept = deployable.sync.driver_traits if in_use(device, deployable, actual) else frozenset()
    return kept.union(deployable.offer.traits)


def own_traits(device: DeviceState, deployable: PublishedDeployable, actual: Provider) -> frozenset[str]:
    """All that we publish: the driver's, the rule's, and those of the deployable's attributes."""
    offer = device.facts.offer(deployable.offer.key) or deployable.offer
    return driver_traits(device, deployable, actual).union(
        {names.OWNER_TRAIT}, offer.extra_traits, deployable.adopted_traits, deployable.operator_traits
    )


def traits(device: DeviceState, deployable: PublishedDeployable, actual: Provider) -> frozenset[str]:
    """Ours, and those that an operator set in Placement itself."""
    others = actual.traits - deployable.sync.published_traits
    operators = {trait for trait in others if not trait.startswith(names.RESERVED_TRAIT_PREFIXES)}
    return own_traits(device, deployable, actual) | operators


def inventories(
    device: DeviceState, deployable: Deployable, actual: Provider, as_if_clean: Collection[str] = ()
) -> dict[str, Inventory]:
    """By resource class. Whatever is neither free nor covered by an allocation is reserved."""
    offer, free = deployable.offer, free_capacity(device, deployable, as_if_clean)
    bound = guests(device, deployable)
    # Reserved under its guest already, so that there is no moment after the delete in which it looks free.
    used_up = deployable.total == 1 and any(binding.one_time for binding in bound)
    closed = not free.fits or used_up

    def inventory(resource_class: str, total: int, left: int, costs: Iterable[int]) -> Inventory:
        needed = Counter[str]()
        for binding, cost in zip(bound, costs, strict=True):
            needed[binding.instance_uuid] += cost
        covered = sum(min(cost, _allocated(actual, instance, resource_class)) for instance, cost in needed.items())
        total = max(total, 1)
        return Inventory(total, total if closed else min(total, max(0, total - left - covered)), max_unit=total)

    places = inventory(offer.resource_class, deployable.total, free.open, (1 for _ in bound))
    wanted = {offer.resource_class: places}
    if offer.pool:
        sizes = [max(size.memory_mb, 1) for size in [fit.size for fit in free.fits] or offer.sizes] or [1]
        memory = inventory(names.MEMORY, offer.pool.memory_mb, free.memory_mb, (b.memory_mb for b in bound))
        wanted = {
            offer.resource_class: replace(places, max_unit=1),
            names.MEMORY: replace(memory, min_unit=min(sizes), max_unit=max(sizes)),
        }
        if offer.pool.millicores:
            costs = (binding.millicores for binding in bound)
            wanted[names.MILLICORES] = inventory(names.MILLICORES, offer.pool.millicores, free.millicores, costs)
    elif (before := actual.inventories.get(offer.resource_class)) and in_use(device, deployable, actual):
        # Nova writes a server's whole allocation again when it moves or changes, and max_unit is checked then.
        wanted[offer.resource_class] = replace(places, max_unit=max(places.max_unit, before.max_unit))

    # Placement refuses to drop a class that has allocations.
    allocated = {name for allocation in actual.allocations.values() for name in allocation.resources}
    return {name: old for name, old in all_reserved(actual).items() if name in allocated} | wanted


def all_reserved(provider: Provider) -> dict[str, Inventory]:
    return {name: replace(inventory, reserved=inventory.total) for name, inventory in provider.inventories.items()}


def may_change_type(device: DeviceState, deployable: Deployable, actual: Provider) -> bool:
    """Whether nothing uses the provider's old type, and nothing can start to."""
    # A binding that was handed over from another provider never had this one's type.
    own = (b for b in device.bindings if b.offer_key == deployable.offer.key and b.rp_uuid == deployable.rp_uuid)
    return (
        actual.fully_reserved
        and not in_use(device, deployable, actual)
        and all(binding.state is BindingState.SPENT for binding in own)
    )


def places_allocated(provider: Provider) -> dict[str, int]:
    """By consumer: how many ARQs its allocation stands for. A pool's memory and compute are not places."""
    return {
        consumer: sum(amount for name, amount in allocation.resources.items() if name not in names.CAPACITY_CLASSES)
        for consumer, allocation in provider.allocations.items()
    }


def _allocated(actual: Provider, instance: str, resource_class: str) -> int:
    allocation = actual.allocations.get(instance)
    return allocation.resources.get(resource_class, 0) if allocation else 0
