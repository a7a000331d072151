"""Reads devices.yaml. `python -m accelsvc.agent.devicefile` prints its JSON Schema."""

import re
from pathlib import Path

from accelsvc.agent.devicefile import grammar, yamltext
from accelsvc.drivers.schema import ParseError, Schema
from accelsvc.model.errors import ConfigError
from accelsvc.model.rules import Rule

MAX_BYTES = 4 * 2**20


def parse(source: bytes | str, name: str = "devices.yaml") -> tuple[Rule, ...]:
    """Raises `ConfigError` with one line: the file, the rule and the cause."""
    if len(source) > MAX_BYTES:
        raise ConfigError(f"{name}: larger than {MAX_BYTES // 2**20} MiB")
    try:
        document = yamltext.parse(source)
        if document.value is None:
            raise ParseError(1, "the file is empty; to offer nothing, write `devices: []`")
        rules: tuple[Rule, ...] = grammar.FILE.read(document)["devices"]
    except ParseError as error:
        cause = re.sub(r"^devices: (?=rule \d)", "", error.cause)
        raise ConfigError(f"{name}: line {error.line}: {cause}") from None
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
    """The JSON Schema of the file, with the keys of the drivers that are installed."""
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "devices.yaml"}
    return head | grammar.FILE.schema()
