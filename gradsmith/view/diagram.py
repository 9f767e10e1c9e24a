"""The graph that readers produce and renderers consume. It holds no tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

#: The segments of a module's qualified name. `Node.group_path` prepends the phase.
type GroupPath = tuple[str, ...]
#: The indices that select one value from a node's nested return value. () selects all.
type IndexPath = tuple[int, ...]

#: The node kinds of model state, which stays allocated whether or not it is saved.
STATE_KINDS = frozenset({"parameter", "buffer", "constant"})

TEXT_COLOR = "#1f2933"
SECONDARY_COLOR = "#5f6b78"
SAVED_COLOR = "#8a4a00"
SAVED_FILL = "#ffe9b8"
FALLBACK_COLOR = "#c0182b"
FALLBACK_FILL = "#ffd6da"
INTERFACE_FILL = "#e4e7eb"
PHASE_FILLS = {"forward": "#eef5fd", "backward": "#f4f0fb"}
_SAVED_FILL_SCALE = ("#fff8e6", "#fff0c9", "#ffe3a3", "#ffd47f")


@dataclass(slots=True)
class Result:
    """One value that a node returns. A field with no recorded metadata has its default."""

    index_path: IndexPath = ()
    dtype: str = ""
    #: None if the value is not a tensor.
    shape: tuple[str, ...] | None = None
    #: Computed from the example sizes. 0 if a size is data-dependent.
    size_in_bytes: int = 0
    is_saved: bool = False
    #: The size of the storage that saving this value retains, or 0 if that storage is
    #: model state or is attributed to another result.
    saved_bytes: int = 0

    @property
    def type_name(self) -> str:
        """The dtype, followed by the shape for a tensor: `float32[2, 3]`."""
        if self.shape is None:
            return self.dtype
        return f"{self.dtype}[{', '.join(self.shape)}]"


class Edge(NamedTuple):
    """A use of `source.results[result_index]` as the argument `argument_name`."""

    source: Node
    result_index: int
    argument_name: str


class Argument(NamedTuple):
    """An argument of a call, with its value as the Python expression `code`."""

    name: str
    code: str
    is_keyword: bool
    is_literal: bool


@dataclass(slots=True, eq=False)
class Node:
    """An op, an input, an output or a reference to a subgraph."""

    name: str
    #: "op", "graph", or a role in the signature, such as "parameter" or "gradient".
    kind: str
    #: The FX opcode, such as "placeholder" or "call_function".
    opcode: str
    label: str
    #: The qualified name of the op, or the name of the value in the model.
    target: str
    #: A Python expression for the callee or the attribute.
    code: str = ""
    #: "forward", "backward", or "" outside a training graph.
    phase: str = ""
    module_path: GroupPath = ()
    arguments: list[Argument] = field(default_factory=list)
    input_edges: list[Edge] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    #: The name and index path of each FX `getitem` node that was merged into this node.
    getitems: list[tuple[str, IndexPath]] = field(default_factory=list)
    #: Whether the results alias the first argument.
    is_view: bool = False
    #: The file name and line number in the user's code.
    source_location: tuple[str, int] | None = None
    #: For a backward node, the forward node that it differentiates or recomputes.
    forward_node_name: str | None = None
    #: Whether this node recomputes a forward value that was not saved.
    is_recomputation: bool = False
    #: The YAML rule that emitted this node.
    rule: str | None = None
    #: The op or Function without a rule whose own backward emitted this node.
    fallback: str | None = None
    subgraph: Graph | None = None

    @property
    def group_path(self) -> GroupPath:
        """`module_path`, preceded by the phase if there is one."""
        return (self.phase, *self.module_path) if self.phase else self.module_path

    @property
    def forward_relation(self) -> str | None:
        """A label for the relation to the forward node, if there is one."""
        relation = "recomputes" if self.is_recomputation else "gradient of"
        return self.forward_node_name and f"{relation} {self.forward_node_name}"

    @property
    def is_saved(self) -> bool:
        return any(result.is_saved for result in self.results)

    @property
    def saved_bytes(self) -> int:
        return sum(result.saved_bytes for result in self.results)


@dataclass(eq=False)
class Graph:
    """A list of nodes in topological order."""

    name: str
    nodes: list[Node] = field(default_factory=list)
    #: Text to display above the graph, by title, such as an op's formula.
    notes: dict[str, str] = field(default_factory=dict)

    def collect_graphs(self) -> list[Graph]:
        """Return this graph and all nested subgraphs, without duplicates."""
        graphs = {self: None}
        for node in self.nodes:
            if node.subgraph is not None:
                graphs.update(dict.fromkeys(node.subgraph.collect_graphs()))
        return list(graphs)


def assign_saved_bytes(nodes: Iterable[Node]) -> None:
    """Set `saved_bytes` on the first saved result that aliases each non-state storage."""
    view_bases: dict[Node, tuple[Node, int]] = {}
    counted_storages = set()
    for node in nodes:
        if node.is_view and node.input_edges:
            source, result_index, _ = node.input_edges[0]
            view_bases[node] = view_bases.get(source, (source, result_index))
        for result_index, result in enumerate(node.results):
            if result.is_saved:
                storage = view_bases.get(node, (node, result_index))
                base, base_index = storage
                if base.kind not in STATE_KINDS and storage not in counted_storages:
                    counted_storages.add(storage)
                    result.saved_bytes = base.results[base_index].size_in_bytes


def mark_recomputations(nodes: Iterable[Node]) -> None:
    """Mark each node that has the target of its forward node, and no rule or fallback."""
    targets_by_name: dict[str | None, str] = {}
    for node in nodes:
        targets_by_name[node.name] = node.target
        if node.rule is None and node.fallback is None:
            forward_target = targets_by_name.get(node.forward_node_name)
            node.is_recomputation = forward_target == node.target


def sum_saved_bytes_by_group(nodes: Iterable[Node]) -> Counter[GroupPath]:
    """Return the saved bytes of each group, subgroups included. () is the whole graph."""
    totals: Counter[GroupPath] = Counter()
    for node in nodes:
        if saved_bytes := node.saved_bytes:
            group_path = node.group_path
            for length in range(len(group_path) + 1):
                totals[group_path[:length]] += saved_bytes
    return totals


def select_saved_fill(saved_bytes: int, max_saved_bytes: int) -> str:
    """Return a fill color that darkens as `saved_bytes` approaches `max_saved_bytes`."""
    index = (saved_bytes * len(_SAVED_FILL_SCALE) - 1) // max_saved_bytes
    return _SAVED_FILL_SCALE[index]


def format_bytes(size: float) -> str:
    """Format a size in bytes with a decimal unit: `1.5 kB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`: `2 ops`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def format_saved_label(result: Result) -> str:
    """Return the label of a saved result, with its `saved_bytes` unless that is 0."""
    if result.saved_bytes:
        return f"saved, {format_bytes(result.saved_bytes)}"
    return "saved"


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character, including newlines, with its Python escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
