"""Turns a request's query and body into the types that its handler declares, or says what is wrong with them."""

import re
from typing import Any
from urllib.parse import parse_qsl

import msgspec
import webob

from accelsvc.api import fields
from accelsvc.model.errors import Invalid, TooLarge, UnsupportedMedia

MAX_BODY = 1024 * 1024
MAX_HEADERS = 128 * 1024  # with the query, in which Nova lists the ARQs that it deletes
MAX_QUERY_KEYS = 64
TOO_LARGE = f"body: larger than {MAX_BODY} bytes"
_CUT_SHORT = "body: it ended early, or its chunks are malformed"
# Cyborg takes these as filters and does nothing with them.
_IDLE_FILTERS = {"parent_uuid", "root_uuid", "board", "availability", "interface_type", "instance_uuid"}


def query(text: str, shape: type[fields.Query]) -> Any:
    try:
        pairs = parse_qsl(text, keep_blank_values=True, errors="strict", max_num_fields=MAX_QUERY_KEYS)
    except ValueError:
        raise Invalid(f"query: not UTF-8, or more than {MAX_QUERY_KEYS} keys") from None
    if issubclass(shape, fields.Sorted):
        pairs = _unfolded(pairs)
    given: dict[str, str] = {}
    for key, value in pairs:
        if key in given or "\0" in value:
            raise Invalid(f"{key[:60]}: given twice, or holds a NUL character")
        given[key] = value
    return convert(given, shape, "query", strict=False)


def body(request: webob.Request) -> bytes:
    try:
        data: bytes = request.body_file.read(MAX_BODY + 1)
    except (OSError, ValueError):
        raise Invalid(_CUT_SHORT) from None
    if len(data) > MAX_BODY:
        raise TooLarge(TOO_LARGE)
    if len(data) < (request.content_length or 0):
        raise Invalid(_CUT_SHORT)
    media = request.content_type.strip().lower()
    if data and media and media != "application/json" and not media.endswith("+json"):
        raise UnsupportedMedia("Content-Type: must be application/json")
    return data


def json(data: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise _explained(error, "body") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid(f"body: not JSON: {error}") from None
    except RecursionError:
        raise Invalid("body: nested too deeply") from None


def convert(value: object, shape: Any, where: str, strict: bool = True) -> Any:
    try:
        return msgspec.convert(value, shape, strict=strict)
    except msgspec.ValidationError as error:
        raise _explained(error, where) from None


def _unfolded(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    names, values = ([value for key, value in pairs if key == f"filters.{part}"] for part in ("field", "value"))
    if len(names) != len(values):
        raise Invalid("filters.field: each needs one filters.value")
    plain = [pair for pair in pairs if pair[0] not in ("filters.field", "filters.value")]
    return plain + [pair for pair in zip(names, values, strict=True) if pair[0] not in _IDLE_FILTERS]


def _explained(error: msgspec.ValidationError, where: str) -> Invalid:
    cause, _, path = str(error).partition(" - at `")
    for pattern, meaning in fields.PATTERN_MEANINGS.items():
        if cause.endswith(repr(pattern)):
            cause = meaning
    field = re.sub(r"^(key` in `)?\$(\[0\](?=\.))?\.?|`$", "", path)
    return Invalid(f"{field or where}: {cause[:300]}")
