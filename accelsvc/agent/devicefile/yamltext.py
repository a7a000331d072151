"""YAML in which every scalar stays text, since ids such as `1e04` and `0010` would be read as numbers."""

from collections.abc import Iterator

import yaml

from accelsvc.drivers.schema import Node, ParseError

MAX_DEPTH = 12
MAX_VALUES = 500_000  # with every alias written out
_QUOTE_GLOBS = "put a glob that starts with * in quotes"
# Advice for a syntax error that has one of these nearby.
_SLIPS = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "there is a no-break space on this line or the one before",
    "```": "remove the ``` lines",
}


def parse(source: bytes | str) -> Node:
    try:
        events = yaml.parse(source, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        builder = _Builder(events)
        documents = [builder.node(event, 0) for event in events if isinstance(event, yaml.NodeEvent)]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, source) from None
    except (yaml.YAMLError, UnicodeError):
        raise ParseError(1, "not UTF-8 text, or it has control characters") from None
    documents = [document for document in documents if document.value is not None]
    if len(documents) > 1:
        raise ParseError(documents[1].line, "a second YAML document begins here; join them into one")
    return documents[0] if documents else Node(None, 1)


def _syntax_error(error: yaml.MarkedYAMLError, source: bytes | str) -> ParseError:
    line = error.problem_mark.line if error.problem_mark else 0
    text = source if isinstance(source, str) else source.decode(errors="replace")
    nearby = "".join(text.splitlines()[max(0, line - 1) : line + 1])
    cause = next(
        (advice for mark, advice in _SLIPS.items() if mark in nearby), f"{error.problem} {error.context or ''}".strip()
    )
    if "alias" in (error.context or ""):
        cause = _QUOTE_GLOBS
    return ParseError(line + 1, f"not valid YAML: {cause}")


class _Builder:
    """Builds nodes from the parser's events, so that a file past a limit is refused before it is all parsed."""

    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str, Node] = {}

    def node(self, event: yaml.NodeEvent, depth: int) -> Node:
        line = event.start_mark.line + 1 if event.start_mark else 1
        if depth > MAX_DEPTH:
            raise ParseError(line, f"nested more than {MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ParseError(line, f"no anchor &{event.anchor}; {_QUOTE_GLOBS}")
            return self._anchors[event.anchor]
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            node = Node(None if is_null else event.value.strip(), line)
        else:
            children, weight = [], 1
            while isinstance(child := next(self._events), yaml.NodeEvent):
                children.append(self.node(child, depth + 1))
                if (weight := weight + children[-1].weight) > MAX_VALUES:
                    raise ParseError(line, f"more than {MAX_VALUES} values")
            node = Node(_mapping(children) if isinstance(event, yaml.MappingStartEvent) else children, line, weight)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node


def _mapping(children: list[Node]) -> dict[str, Node]:
    merged: dict[str, Node] = {}
    own: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.value, str):
            raise ParseError(key.line, "a key must be text")
        if key.value in own:
            raise ParseError(key.line, f"{key.value!r} is given twice; is a `-` missing before a rule?")
        if key.value != "<<":
            own[key.value] = Node(value.value, key.line, value.weight)
            continue
        for source in value.value if isinstance(value.value, list) else [value]:
            if not isinstance(source.value, dict):
                raise ParseError(key.line, "<< needs a mapping")
            merged = source.value | merged
    return merged | own
