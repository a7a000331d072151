"""/device_profiles"""

from typing import Annotated, Any
from uuid import UUID, uuid4

from msgspec import UNSET, Meta, Struct

from accelsvc.api import versions
from accelsvc.api.call import Call
from accelsvc.api.fields import Name, NextLinks, Paged, Query, Resource, Text, is_uuid
from accelsvc.clients import availability
from accelsvc.clients.availability import Availability
from accelsvc.db import profiles
from accelsvc.model import profiles as rules
from accelsvc.model.errors import Invalid, NotFound
from accelsvc.model.profiles import DeviceProfile


class NewProfile(Struct):
    name: Name
    groups: list[dict[str, Any]]
    description: Text | None = None
    uuid: UUID | None = None


class ProfileQuery(Paged, frozen=True):
    name: str | None = None  # one, or several between commas


class ProfileNames(Query, frozen=True):
    value: str


class Profile(Resource, kw_only=True):
    name: str
    description: str | None
    groups: list[dict[str, str]]


class OneProfile(Struct):
    device_profile: Profile


class Profiles(Struct):
    device_profiles: list[Profile]
    device_profiles_links: NextLinks = UNSET


def index(call: Call, query: ProfileQuery) -> Profiles:
    """List device profiles. With a service token, their groups have the traits that keep them off Nova's providers."""
    found = call.db.run(profiles.listing, None if query.name is None else query.name.split(","), query.page)
    links = query.next_links(call, "device_profiles", [stored.uuid for stored in found])
    return Profiles([_view(call, stored) for stored in found], links)


def show(call: Call, profile: str) -> OneProfile:
    """Show a device profile by UUID, or from 2.2 by name."""
    if not is_uuid(profile):
        versions.require(call.version, versions.PROFILE_BY_NAME, "showing a device profile by name")
    return OneProfile(_view(call, _find(call, profile)))


def create(call: Call, body: Annotated[list[NewProfile], Meta(min_length=1, max_length=1)]) -> Profile:
    """Create a device profile."""
    (new,) = body
    groups = rules.checked_groups(new.groups)
    stored = call.db.transact(profiles.create, str(new.uuid or uuid4()), new.name, new.description, groups)
    return _view(call, stored, as_stored=True)


def delete(call: Call, profile: str) -> None:
    """Delete a device profile by UUID or by name."""
    if is_uuid(profile):
        call.db.transact(profiles.delete, uuids=[profile.lower()])
    else:
        call.db.transact(profiles.delete, names=[profile])


def delete_named(call: Call, query: ProfileNames) -> None:
    """Delete several device profiles by name: all of them or none."""
    if not query.value:
        raise Invalid("value: name at least one device profile")
    call.db.transact(profiles.delete, names=query.value.split(","))


def check(call: Call, profile: str) -> Availability:
    """Ask Placement whether the profile would schedule now."""
    groups = _find(call, profile).groups
    if call.runtime.placement is None:
        return Availability("unknown", "the API has no [placement] credentials")
    with call.runtime.waiting.for_placement.enter():
        return availability.check(call.runtime.placement, groups)


def _find(call: Call, profile: str) -> DeviceProfile:
    stored = (
        call.db.run(profiles.by_uuid, profile.lower()) if is_uuid(profile) else call.db.run(profiles.by_name, profile)
    )
    if stored is None:
        raise NotFound(f"device profile {profile} was not found")
    return stored


def _view(call: Call, stored: DeviceProfile, as_stored: bool = False) -> Profile:
    groups = (
        stored.groups if as_stored or not call.has_service_token else list(map(rules.for_scheduling, stored.groups))
    )
    resource = call.resource_fields("device_profiles", stored.uuid, stored.created_at, stored.updated_at)
    return Profile(name=stored.name, description=stored.description, groups=groups, **resource)
