"""A host's provider tree in Placement, read and written with as few calls as will do."""

from dataclasses import replace
from functools import cached_property

from accelsvc.clients.placement import Node, Placement, is_race
from accelsvc.clients.session import Refused
from accelsvc.conductor.retirement import retire
from accelsvc.model import names, providers
from accelsvc.model.records import Allocation, Deployable, Inventory, Provider


class Tree:
    def __init__(self, placement: Placement, root: Node, nodes: list[Node]) -> None:
        self._placement, self.root = placement, root
        self.children = {node.uuid: node for node in nodes if node.uuid != root.uuid}

    @classmethod
    def find(cls, placement: Placement, root_names: tuple[str, ...], last_uuid: str | None) -> "Tree | None":
        nodes = placement.providers(in_tree=last_uuid) if last_uuid else []
        root = next((node for node in nodes if not node.parent_provider_uuid and node.name in root_names), None)
        if root:
            return cls(placement, root, nodes)
        root = next(filter(None, map(placement.root, root_names)), None)
        return cls(placement, root, placement.providers(in_tree=root.uuid)) if root else None

    def read(self, deployable: Deployable) -> Provider | None:
        """Every write raises a provider's generation, but deleting an allocation does not."""
        node, seen = self.children.get(deployable.rp_uuid), deployable.seen
        if node is None:
            return None
        if seen is None or seen.generation != node.generation:
            return self._placement.read(node)
        # A server also has an allocation on the root, so one call vouches for those on all the children.
        if all(
            (on_root := self._root_allocations.get(consumer))
            and on_root.consumer_generation == allocation.consumer_generation
            for consumer, allocation in seen.allocations.items()
        ):
            return seen
        return replace(seen, allocations=self._placement.allocations(node.uuid))

    def ensure(self, uuid: str, name: str) -> Provider | None:
        """Create or rename a provider. Returns what a new one holds."""
        node = self.children.get(uuid)
        if node is None:
            self.children[uuid] = node = self._placement.create(uuid, name, self.root.uuid)
            return self._placement.read(node)
        if (node.name, node.parent_provider_uuid) != (name, self.root.uuid):
            self.children[uuid] = self._placement.move(uuid, name, self.root.uuid)
        return None

    def set_inventories(
        self, changes: dict[str, tuple[Provider, dict[str, Inventory]]]
    ) -> dict[str, Provider | Refused]:
        results: dict[str, Provider | Refused] = {}
        try:
            if len(changes) > 1:
                return dict(self._placement.reshape(changes))
        except Refused:
            pass  # one bad provider fails the batch, and so does a user without the service role
        for uuid, (provider, wanted) in changes.items():
            try:
                results[uuid] = self._placement.set_inventories(uuid, provider, wanted)
            except Refused as error:
                results[uuid] = error
        return results

    def rivals(self, ours: set[str]) -> dict[str, list[str]]:
        """Other services' providers by name, with their classes if they are Nova's mdev parents."""
        root = self.root.name
        return {
            node.name: list(self._placement.inventories(uuid))
            if providers.is_novas_mdev_parent(root, node.name)
            else []
            for uuid, node in self.children.items()
            if uuid not in ours and not node.name.startswith(names.provider_prefix(root))
        }

    def retire_strays(self, ours: set[str]) -> list[str]:
        """Providers with our name and trait that the database does not know promise what no bind can give.

        Returns the names of those that still have allocations.
        """
        stuck = []
        for uuid, node in list(self.children.items()):
            if uuid in ours or not node.name.startswith(names.provider_prefix(self.root.name)):
                continue
            provider = self._placement.read(node)
            if names.OWNER_TRAIT not in provider.traits and (provider.traits or provider.inventories):
                continue
            try:
                if not provider.allocations:
                    retire(self._placement, uuid, provider)
                    continue
                if not provider.fully_reserved:
                    shut = {name: replace(stock, reserved=stock.total) for name, stock in provider.inventories.items()}
                    self._placement.set_inventories(uuid, provider, shut)
            except Refused as error:
                if error.http_status != 409 or is_race(error):  # the next pass sees what has changed
                    raise
            stuck.append(node.name)
        return stuck

    @cached_property
    def _root_allocations(self) -> dict[str, Allocation]:
        return self._placement.allocations(self.root.uuid)
