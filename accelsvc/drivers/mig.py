"""Which sets of MIG instances fit on a card. Sysfs does not show instances, so a rule declares them."""

import re
from collections.abc import Mapping

from accelsvc.drivers.base import Misconfigured
from accelsvc.drivers.mediated import short_name
from accelsvc.drivers.sysfs import MdevType
from accelsvc.model.rules import MigProfile

# Board, compute slices, gigabytes, series and media extension: `A100-1-5CME`.
_NAME = re.compile(r"(.+)-(\d)-(\d+)[A-Z]?(ME)?")


def _eight_slots(eighth: int, quarter: int, half: int, whole: int) -> dict[str, MigProfile]:
    """The arguments are the gigabytes by which NVIDIA names those parts of the board's memory."""
    return {
        f"1g.{eighth}gb": MigProfile((0, 1, 2, 3, 4, 5, 6), 1),
        f"1g.{quarter}gb": MigProfile((0, 2, 4, 6), 2),
        f"2g.{quarter}gb": MigProfile((0, 2, 4), 2),
        f"3g.{half}gb": MigProfile((0, 4), 4),
        f"4g.{half}gb": MigProfile((0,), 4),
        f"7g.{whole}gb": MigProfile((0,), 8),
    }


# By the board's name in its vGPU types. The slots of the A30, A100 and H100 are from NVIDIA's MIG user guide.
# The other boards are taken to have the same slots, as NVIDIA/vgpu-device-manager gives them the same counts.
GEOMETRIES = {
    "A30": {
        "1g.6gb": MigProfile((0, 1, 2, 3), 1),
        "2g.12gb": MigProfile((0, 2), 2),
        "4g.24gb": MigProfile((0,), 4),
    },
    **dict.fromkeys(("A100", "A100X", "A800"), _eight_slots(5, 10, 20, 40)),
    **dict.fromkeys(("A100D", "A100DX", "A800D", "A800DX"), _eight_slots(10, 20, 40, 80)),
    **dict.fromkeys(("H100", "H100XM", "H800", "H800XM"), _eight_slots(10, 20, 40, 80)),
    **dict.fromkeys(("H100L", "H100XL", "H800L"), _eight_slots(12, 24, 47, 94)),
    **dict.fromkeys(("H20", "GH200"), _eight_slots(12, 24, 48, 96)),
    **dict.fromkeys(("H20X", "H200", "H200X"), _eight_slots(18, 35, 71, 141)),
    "H100XS": _eight_slots(8, 16, 32, 64),
    "GH200L": _eight_slots(18, 36, 72, 144),
    "B200X": _eight_slots(23, 45, 90, 180),
}


def most_instances(kind: MdevType, extension: Mapping[str, MigProfile]) -> int | None:
    """On a card that has only this type. None if the type is not backed by MIG, or its profile is unknown."""
    name = _NAME.fullmatch(short_name(kind.name))
    if not name or not (profile := _profile(name, extension)):
        return None
    count = first_free = 0
    for start in sorted(profile.starts):
        if start >= first_free:
            count, first_free = count + 1, start + profile.width
    return 1 if name[4] else count


def is_backed(kind: MdevType) -> bool:
    return _NAME.fullmatch(short_name(kind.name)) is not None


def conflict(
    counts: Mapping[MdevType, int], existing: Mapping[MdevType, int], extension: Mapping[str, MigProfile]
) -> str | None:
    """Each existing vGPU proves an instance, also one that the rule does not declare."""
    proven = dict(counts)
    for kind, count in existing.items():
        name = _NAME.fullmatch(short_name(kind.name))
        if name and _profile(name, extension):
            proven[kind] = max(count, counts.get(kind, 0))
    try:
        check(proven, extension)
    except Misconfigured as error:
        return f"the card cannot have the declared GPU instances beside those of its vGPUs: {error}"
    return None


def check(counts: Mapping[MdevType, int], extension: Mapping[str, MigProfile]) -> None:
    layouts = {0}  # each a bit mask of taken slots
    with_media = 0
    for kind, count in counts.items():
        if not (name := _NAME.fullmatch(short_name(kind.name))):
            raise Misconfigured(
                f"split: {kind.label} is not backed by MIG, and a card without MIG serves "
                "one size at a time; use type or pool"
            )
        if not (profile := _profile(name, extension)):
            raise Misconfigured(f"the MIG profile {_profile_name(name)} of {name[1]} is unknown; add it under geometry")
        if 0 < kind.max_instance < count:
            raise Misconfigured(f"the card takes at most {kind.max_instance} of {kind.label}, not {count}")
        with_media += count if name[4] else 0
        spots = [((1 << profile.width) - 1) << start for start in profile.starts]
        for _ in range(count):
            layouts = {taken | spot for taken in layouts for spot in spots if not taken & spot}
    if with_media > 1:
        raise Misconfigured("only one MIG instance of a card can have the media extension")
    if not layouts:
        wanted = " + ".join(f"{count} x {short_name(kind.name)}" for kind, count in counts.items())
        raise Misconfigured(f"{wanted} do not fit in the card's MIG slots")


def _profile_name(name: re.Match[str]) -> str:
    return f"{name[2]}g.{name[3]}gb"


def _profile(name: re.Match[str], extension: Mapping[str, MigProfile]) -> MigProfile | None:
    return {**GEOMETRIES.get(name[1], {}), **extension}.get(_profile_name(name))
