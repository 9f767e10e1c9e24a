"""Parses YAML into a tree of strings with source locations.

Scalars are not converted to other types, so `on`, `no` and `1e-5` keep their spelling.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import yaml

from gradsmith.codegen.spec.diagnostics import (
    DiagnosticEngine,
    Location,
    Source,
    Text,
    make_error,
)
from gradsmith.codegen.spec.keys import KINDS

#: Limits on a file after its aliases are expanded.
MAX_DEPTH = 32
MAX_NODES = 500_000
MAX_CHARACTERS = 32 * 2**20

#: A pattern near a YAML syntax error -> the suggested fix.
_SYNTAX_FIXES = {
    r"^ *\t": "indent with spaces, not tabs",
    "\xa0": "replace the non-breaking spaces with ordinary spaces",
    "^```": "remove the Markdown fence around the YAML",
}
#: The anchor and tag that may precede a scalar.
_NODE_PROPERTIES = re.compile(r"(?:[&!]\S*\s+)*")

type YamlNode = Text | SequenceNode | MappingNode
#: A key's name -> the key with its location, and its value.
type Fields = dict[str, tuple[Text, YamlNode]]


@dataclass(slots=True)
class SequenceNode:
    items: list[YamlNode]
    location: Location


@dataclass(slots=True)
class MappingNode:
    fields: Fields
    location: Location


def get_items(node: YamlNode) -> list[YamlNode]:
    """Return the items of a sequence. Any other node counts as a single item."""
    return node.items if isinstance(node, SequenceNode) else [node]


def strip_locations(node: YamlNode) -> object:
    """Convert `node` to nested strings, lists and dicts."""
    if isinstance(node, Text):
        return node.value
    if isinstance(node, SequenceNode):
        return [strip_locations(item) for item in node.items]
    return {key: strip_locations(value) for key, (_, value) in node.fields.items()}


def read_documents(source: Source, diagnostics: DiagnosticEngine) -> list[YamlNode]:
    """Return the root node of each YAML document in `source`.

    Add duplicate keys to `diagnostics`, and raise `SpecError` for any other error.
    """
    try:
        return _TreeBuilder(source, diagnostics).read_documents()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, column = (mark.line + 1, mark.column + 1) if mark else (1, 1)
        raise make_error(
            Location(source, line, column),
            f"this is not valid YAML: {error.problem}",
            _suggest_syntax_fix(source, line),
        ) from None
    except yaml.reader.ReaderError as error:
        line = source.text.encode().count(b"\n", 0, error.position) + 1
        raise make_error(
            Location(source, line),
            f"this is not valid YAML: {error.reason}",
            "remove the character, or save the file as UTF-8",
        ) from None


def _suggest_syntax_fix(source: Source, line: int) -> str:
    context = "\n".join(source.lines[max(line - 2, 0) : line])
    for pattern, fix in _SYNTAX_FIXES.items():
        if re.search(pattern, context, re.MULTILINE):
            return fix
    return (
        "align the keys of an entry, and put a formula that contains `: ` or spans "
        "lines in a `|` block"
    )


class _Anchor(NamedTuple):
    """An anchored node, and the size that each alias of it adds to the file."""

    node: YamlNode
    node_count: int
    character_count: int
    height: int


class _TreeBuilder:
    """Builds nodes from the YAML event stream, and enforces the size limits."""

    def __init__(self, source: Source, diagnostics: DiagnosticEngine) -> None:
        self.source = source
        self.diagnostics = diagnostics
        self.events: Iterator[yaml.Event] = yaml.parse(source.text, yaml.CSafeLoader)
        self.anchors: dict[str, _Anchor] = {}
        self.node_count = self.character_count = self.max_depth = 0

    def read_documents(self) -> list[YamlNode]:
        return [
            self.read_node(event, 0)
            for event in self.events
            if isinstance(event, yaml.NodeEvent)
        ]

    def read_node(self, event: yaml.Event, depth: int) -> YamlNode:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        mark = event.start_mark
        location = Location(self.source, mark.line + 1, mark.column + 1)
        if isinstance(event, yaml.AliasEvent):
            return self.resolve_alias(event.anchor or "", depth, location)
        if not event.anchor:
            return self.read_content(event, depth, location)
        nodes_before, characters_before = self.node_count, self.character_count
        outer_max_depth, self.max_depth = self.max_depth, depth
        node = self.read_content(event, depth, location)
        self.anchors[event.anchor] = _Anchor(
            node,
            self.node_count - nodes_before,
            self.character_count - characters_before,
            self.max_depth - depth,
        )
        self.max_depth = max(self.max_depth, outer_max_depth)
        return node

    def read_content(
        self, event: yaml.Event, depth: int, location: Location
    ) -> YamlNode:
        if isinstance(event, yaml.ScalarEvent):
            self.add_size(1, len(event.value), depth, location)
            return self.read_scalar(event, location)
        self.add_size(1, 0, depth, location)
        if isinstance(event, yaml.SequenceStartEvent):
            return SequenceNode(list(self.iter_children(depth)), location)
        return self.read_mapping(depth, location)

    def add_size(
        self, node_count: int, character_count: int, depth: int, location: Location
    ) -> None:
        """Add to the running totals, and raise `SpecError` if one exceeds its limit."""
        self.node_count += node_count
        self.character_count += character_count
        if depth > self.max_depth:
            self.max_depth = depth
        if depth > MAX_DEPTH:
            message = f"the YAML is nested more than {MAX_DEPTH} levels deep"
            raise make_error(location, message, "a spec is a flat list of entries")
        if self.node_count > MAX_NODES or self.character_count > MAX_CHARACTERS:
            raise make_error(
                location,
                f"with its aliases expanded, the file contains more than {MAX_NODES} "
                f"values or {MAX_CHARACTERS >> 20} MiB of text",
                "use fewer nested aliases, or split the file",
            )

    def iter_children(self, depth: int) -> Iterator[YamlNode]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.read_node(event, depth + 1)

    def read_mapping(self, depth: int, location: Location) -> MappingNode:
        fields: Fields = {}
        merged_fields: Fields = {}
        children = self.iter_children(depth)
        for key, value in zip(children, children, strict=False):
            if not isinstance(key, Text):
                raise make_error(
                    key.location, "a key must be a scalar", "write `key: value`"
                )
            if key.value == "<<":
                for mapping in get_items(value):
                    if not isinstance(mapping, MappingNode):
                        fix = "merge an entry, as in `<<: *anchor`"
                        raise make_error(key.location, "`<<` requires a mapping", fix)
                    merged_fields = mapping.fields | merged_fields
            elif key.value in fields:
                self.report_duplicate_key(key, fields)
            else:
                fields[key.value] = (key, value)
        return MappingNode(merged_fields | fields, location)

    def report_duplicate_key(self, key: Text, fields: Fields) -> None:
        name = next((fields[kind][1] for kind in KINDS if kind in fields), None)
        first_line = fields[key.value][0].location.line
        with self.diagnostics.collect_errors(
            name.value if isinstance(name, Text) else ""
        ):
            raise make_error(
                key.location,
                f"the key `{key.value}` is already defined on line {first_line}",
                "keep one of them, or start a new entry with `- `",
            )

    def resolve_alias(self, name: str, depth: int, location: Location) -> YamlNode:
        if name not in self.anchors:
            fix = f"put `&{name}` on an earlier value"
            raise make_error(location, f"unknown anchor `{name}`", fix)
        node, node_count, character_count, height = self.anchors[name]
        self.add_size(node_count, character_count, depth + height, location)
        return node

    def read_scalar(self, event: yaml.ScalarEvent, start: Location) -> Text:
        assert event.end_mark
        if event.style or event.anchor or event.tag:
            start = self.find_value_start(event, start)
        last_line = event.end_mark.line + (event.end_mark.column > 0)
        line_count = max(last_line - start.line + 1, 1)
        is_folded = line_count > 1 and event.style != "|"
        return Text(event.value, start, line_count, is_folded)

    def find_value_start(self, event: yaml.ScalarEvent, start: Location) -> Location:
        """Skip the block indicator, quote, anchor and tag that precede a value."""
        if event.style in ("|", ">"):
            for line in self.source.lines[start.line : start.line + 50]:
                if line.strip():
                    indent = len(line) - len(line.lstrip())
                    return Location(self.source, start.line + 1, indent + 1)
        prefix_length = 1 if event.style in ("'", '"') else 0
        if event.anchor or event.tag:
            line = self.source.get_line(start.line)
            match = _NODE_PROPERTIES.match(line, start.column - 1)
            prefix_length += len(match[0]) if match else 0
        if not prefix_length:
            return start
        return Location(self.source, start.line, start.column + prefix_length)
