"""Which sets of MIG instances fit on a card. Sysfs does not show instances, so a rule declares them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from accelsvc.drivers.base import Misconfigured
from accelsvc.drivers.kernel.sysfs import MdevType
from accelsvc.drivers.schema import Key, Number, OneOrMany, Record, Table, Text
from accelsvc.model.rules import Rule

# Board, compute slices, gigabytes, series and media extension: `A100-1-5CME`.
_NAME = re.compile(r"(?P<board>.+)-(?P<slices>\d)-(?P<gb>\d+)[A-Z]?(?P<media>ME)?")
_MOST_SLOTS = 16


@dataclass(frozen=True, slots=True)
class MigProfile:
    """Where on a card a GPU instance may sit: it takes `width` slots from one of `starts`."""

    starts: tuple[int, ...]
    width: int


def _read_profile_name(text: str) -> str:
    if not re.fullmatch(r"\dg\.\d+gb", text.lower()):
        raise ValueError(f"{text!r} is not a MIG profile such as 1g.18gb")
    return text.lower()


_PROFILE = Record(
    {
        "starts": Key(OneOrMany(Number(0, _MOST_SLOTS - 1)), "The slots at which an instance may start."),
        "width": Key(Number(1, _MOST_SLOTS), "The slots that it takes."),
    },
    MigProfile,
    required=("starts", "width"),
)
RULE_KEYS = {"geometry": Key(Table(Text(_read_profile_name), _PROFILE), "MIG profiles that are not built in.")}


def declared(rule: Rule) -> Mapping[str, MigProfile]:
    """The rule's `geometry`, which adds to the built-in profiles and overrides them."""
    return cast(Mapping[str, MigProfile], rule.settings.get("geometry", {}))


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
    name = _NAME.fullmatch(kind.short_name)
    if not name or not (profile := _profile(name, extension)):
        return None
    count = first_free = 0
    for start in sorted(profile.starts):
        if start >= first_free:
            count, first_free = count + 1, start + profile.width
    return 1 if name["media"] else count


def is_backed(kind: MdevType) -> bool:
    return _NAME.fullmatch(kind.short_name) is not None


def conflict(
    counts: Mapping[MdevType, int], existing: Mapping[MdevType, int], extension: Mapping[str, MigProfile]
) -> str | None:
    """Why the declared instances cannot all exist, given that each existing vGPU has one, declared or not."""
    proven = dict(counts)
    for kind, count in existing.items():
        name = _NAME.fullmatch(kind.short_name)
        if name and _profile(name, extension):
            proven[kind] = max(count, counts.get(kind, 0))
    try:
        check(proven, extension)
    except Misconfigured as error:
        return f"the card cannot have the declared GPU instances beside those of its vGPUs: {error}"
    return None


def check(counts: Mapping[MdevType, int], extension: Mapping[str, MigProfile]) -> None:
    """Raise `Misconfigured` unless the card has slots for all these instances at once."""
    layouts = {0}  # each a bit mask of taken slots
    with_media = 0
    for kind, count in counts.items():
        if not (name := _NAME.fullmatch(kind.short_name)):
            raise Misconfigured(
                f"split: {kind.label} is not backed by MIG, and a card without MIG serves "
                "one size at a time; use type or pool"
            )
        if not (profile := _profile(name, extension)):
            unknown = f"{_profile_name(name)} of {name['board']}"
            raise Misconfigured(f"the MIG profile {unknown} is unknown; add it under geometry")
        if 0 < kind.max_instance < count:
            raise Misconfigured(f"the card takes at most {kind.max_instance} of {kind.label}, not {count}")
        with_media += count if name["media"] else 0
        spots = [((1 << profile.width) - 1) << start for start in profile.starts]
        for _ in range(count):
            layouts = {taken | spot for taken in layouts for spot in spots if not taken & spot}
    if with_media > 1:
        raise Misconfigured("only one MIG instance of a card can have the media extension")
    if not layouts:
        wanted = " + ".join(f"{count} x {kind.short_name}" for kind, count in counts.items())
        raise Misconfigured(f"{wanted} do not fit in the card's MIG slots")


def _profile_name(name: re.Match[str]) -> str:
    return f"{name['slices']}g.{name['gb']}gb"


def _profile(name: re.Match[str], extension: Mapping[str, MigProfile]) -> MigProfile | None:
    return {**GEOMETRIES.get(name["board"], {}), **extension}.get(_profile_name(name))
