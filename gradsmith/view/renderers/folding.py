"""Groups nodes into boxes, so that the image of a large graph stays readable."""

import difflib
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, groupby

from gradsmith.errors import GradsmithError
from gradsmith.view.diagram import STATE_KINDS, Edge, Graph, GroupPath, Node
from gradsmith.view.source_location import find_common_ancestor, split_module_path

#: By default, a graph with at most this many nodes gets one box per node.
MAX_UNFOLDED_NODES = 150
#: The approximate number of boxes that a larger graph is folded to by default.
TARGET_BOX_COUNT = 64
#: The number of boxes that is reserved for inputs and outputs, or for merged runs.
_RESERVED_BOX_COUNT = 12
_MIN_RUN_LENGTH = 10
_MAX_NEIGHBORHOOD_SIZE = 30


@dataclass(eq=False)
class Box:
    """A Graphviz node: one node, a collapsed module, or a run of consecutive boxes."""

    phase: str
    #: The path of the expanded module that contains the box.
    parent_path: GroupPath
    nodes: list[Node]
    #: The paths of the collapsed modules that the box represents.
    collapsed_modules: tuple[GroupPath, ...] = ()
    #: Whether the box is outside the focus, and drawn only as the endpoint of an edge.
    is_context: bool = False


def fold_graph(graph: Graph, depth: int | None, focus: str | None) -> list[Box]:
    """Return the boxes to draw for `graph`, in execution order.

    `focus` selects a module by path, or the neighborhood of a node by name. `depth`
    collapses the modules that many levels below the focus, and None selects a depth for
    `TARGET_BOX_COUNT`. Raises `GradsmithError` if `focus` matches no module or node.
    """
    nodes = graph.nodes
    if any(node.subgraph for node in nodes):
        nodes = list(_inline_subgraphs(graph, "", (), ()))
    nodes = _sort_for_display(nodes)
    root_path = split_module_path(focus or "")
    focused_nodes = [
        node for node in nodes if node.module_path[: len(root_path)] == root_path
    ]
    if root_path and not focused_nodes:
        root_path, focused_nodes = (), _find_neighborhood(str(focus), nodes)
    if depth is None:
        boxes = _fold_to_target_count(focused_nodes, len(root_path))
    else:
        boxes = _collapse_modules(focused_nodes, len(root_path) + depth)
    node_indices = {node: index for index, node in enumerate(nodes)}
    boxes += _build_context_boxes(nodes, set(focused_nodes), root_path)
    boxes.sort(key=lambda box: node_indices[box.nodes[len(box.nodes) // 2]])
    return _move_sources_before_users(boxes)


def _move_sources_before_users(boxes: list[Box]) -> list[Box]:
    """Move each box without inputs, such as a constant, before the first box that uses it.

    Otherwise it can follow the collapsed module that reads it, and merging it with that
    module's users would draw a cycle.
    """
    sources = {
        node: box
        for box in boxes
        if not any(node.input_edges for node in box.nodes)
        for node in box.nodes
    }
    ordered_boxes: dict[Box, None] = {}
    for box in boxes:
        for node in box.nodes:
            for edge in node.input_edges:
                if edge.source in sources:
                    ordered_boxes.setdefault(sources[edge.source])
        ordered_boxes.setdefault(box)
    return list(ordered_boxes)


def _inline_subgraphs(
    graph: Graph, phase: str, base_path: GroupPath, caller_path: GroupPath
) -> Iterator[Node]:
    """Yield copies of the nodes of `graph`, with each subgraph inlined as a module.

    In each module path, `base_path` replaces the prefix `caller_path`. The outputs of a
    subgraph become inputs of the node that references it, and its unused inputs are
    omitted.
    """
    cloned_nodes: dict[Node, Node] = {}
    for node in graph.nodes:
        relative_path = node.module_path
        if relative_path[: len(caller_path)] == caller_path:
            relative_path = relative_path[len(caller_path) :]
        input_edges = [
            edge._replace(source=cloned_nodes[edge.source]) for edge in node.input_edges
        ]
        clone = cloned_nodes[node] = replace(
            node,
            phase=phase or node.phase,
            module_path=base_path + relative_path,
            input_edges=input_edges,
        )
        if node.subgraph is not None:
            subgraph_path = clone.module_path
            if (last_segment := split_module_path(node.target)[-1:]) != subgraph_path[
                -1:
            ]:
                subgraph_path += last_segment
            inlined_nodes = list(
                _inline_subgraphs(
                    node.subgraph, clone.phase, subgraph_path, node.module_path
                )
            )
            used_nodes = {e.source for user in inlined_nodes for e in user.input_edges}
            for inlined in inlined_nodes:
                if inlined.opcode == "placeholder" and inlined not in used_nodes:
                    continue
                if inlined.opcode == "output" and inlined.module_path == subgraph_path:
                    input_edges.append(Edge(inlined, 0, ""))
                yield inlined
        yield clone


def _sort_for_display(nodes: list[Node]) -> list[Node]:
    """Move each input to just before its first use, and each output after its producer."""
    sort_keys = {node: float(index) for index, node in enumerate(nodes)}
    for node in reversed(nodes):
        for source, _, _ in node.input_edges:
            if node.opcode == "output":
                if source.input_edges:
                    sort_keys[node] = sort_keys[source] + 0.25
            elif not source.input_edges and source.phase == node.phase:
                sort_keys[source] = sort_keys[node] - 0.25
    return sorted(nodes, key=sort_keys.__getitem__)


def _find_neighborhood(name: str, nodes: list[Node]) -> list[Node]:
    """Return the node `name`, its backward nodes, and their nearest neighbors.

    The breadth-first search stops at `_MAX_NEIGHBORHOOD_SIZE` nodes.
    """
    visited = dict.fromkeys(
        node for node in nodes if name in (node.name, node.forward_node_name)
    )
    if not visited:
        modules = {".".join(node.module_path) for node in nodes if node.module_path}
        suggestions = difflib.get_close_matches(name, modules) or sorted(modules)[:3]
        hint = f" Try {', '.join(map(repr, suggestions))}." if suggestions else ""
        raise GradsmithError(f"No module or node matches focus={name!r}.{hint}")
    neighbors = defaultdict(list)
    for node in nodes:
        for edge in node.input_edges:
            neighbors[node].append(edge.source)
            neighbors[edge.source].append(node)
    queue = deque(visited)
    while queue:
        for node in neighbors[queue.popleft()]:
            if node not in visited and len(visited) < _MAX_NEIGHBORHOOD_SIZE:
                visited[node] = None
                queue.append(node)
    return [node for node in nodes if node in visited]


def _collapse_modules(
    nodes: list[Node], depth: int, max_expanded_leaf_depth: float = math.inf
) -> list[Box]:
    """Return a box for each module at `depth`, and one for each node outside those.

    A leaf module, which has no submodules, gets one box per call. It is also collapsed
    if it is deeper than `max_expanded_leaf_depth`.
    """
    module_paths = {node.module_path for node in nodes}
    non_leaf_paths = {
        path[:length] for path in module_paths for length in range(len(path))
    }
    boxes: list[Box] = []
    latest_boxes: dict[tuple[str, GroupPath], Box] = {}
    current_box, entered_boxes = None, set()
    for node in nodes:
        path = node.module_path[:depth]
        # Other nodes are not in call order, so they cannot indicate a new call.
        is_in_call_order = (
            node.kind == "op" and bool(node.input_edges) and not node.is_recomputation
        )
        is_leaf = bool(path) and path not in non_leaf_paths
        if len(path) < depth and not (is_leaf and len(path) > max_expanded_leaf_depth):
            box = Box(node.phase, path, [])
        else:
            box = latest_boxes.get((node.phase, path)) or Box(
                node.phase, path[:-1], [], (path,)
            )
            is_reentered = box in entered_boxes and box is not current_box
            if is_leaf and is_in_call_order and is_reentered:
                box = replace(box, nodes=[])
            latest_boxes[node.phase, path] = box
        if not box.nodes:
            boxes.append(box)
        box.nodes.append(node)
        if is_in_call_order:
            current_box = box
            entered_boxes.add(box)
    return boxes


def _fold_to_target_count(nodes: list[Node], root_depth: int) -> list[Box]:
    """Expand modules below `root_depth` while they fit in `TARGET_BOX_COUNT` boxes.

    A level is also expanded if the submodules of one module contain most of the nodes.
    Any excess boxes are then merged.
    """
    node_counts = Counter((node.phase, node.module_path) for node in nodes)
    max_depth = max((len(path) for _, path in node_counts), default=0)
    if len(nodes) <= MAX_UNFOLDED_NODES:
        return _collapse_modules(nodes, max_depth + 1)

    def count_modules(depth: int) -> int:
        return len({(phase, path[:depth]) for phase, path in node_counts})

    def has_dominant_module(depth: int) -> bool:
        descendant_counts: Counter[GroupPath] = Counter()
        for (_, path), node_count in node_counts.items():
            if len(path) > depth:
                descendant_counts[path[:depth]] += node_count
        return 2 * max(descendant_counts.values(), default=0) > len(nodes)

    module_budget = TARGET_BOX_COUNT - _RESERVED_BOX_COUNT
    depth = next(
        depth
        for depth in count(root_depth + 1)
        if depth >= max_depth
        or (count_modules(depth + 1) > module_budget and not has_dominant_module(depth))
    )
    # Expanding a leaf module would reveal no structure, so it stays collapsed.
    boxes = _collapse_modules(nodes, depth, max_expanded_leaf_depth=root_depth)
    return _merge_excess_boxes(_move_sources_before_users(boxes))


def _merge_excess_boxes(boxes: list[Box]) -> list[Box]:
    """Merge runs of consecutive boxes to approach `TARGET_BOX_COUNT`.

    Inputs, outputs and collapsed modules are merged only if there are too many of them.
    """
    if len(boxes) <= TARGET_BOX_COUNT:
        return boxes
    interface_boxes = {
        box
        for box in boxes
        if not box.collapsed_modules
        and box.nodes[0].kind not in (*STATE_KINDS, "op", "gradient")
    }
    pinned_boxes: set[Box] = set()
    if len(interface_boxes) <= _RESERVED_BOX_COUNT:
        pinned_boxes |= interface_boxes
    module_boxes = {box for box in boxes if box.collapsed_modules}
    if len(module_boxes) <= TARGET_BOX_COUNT:
        pinned_boxes |= module_boxes
    run_count = max(TARGET_BOX_COUNT - len(pinned_boxes), _RESERVED_BOX_COUNT)
    mergeable_count = len(boxes) - len(pinned_boxes)
    run_length = max(math.ceil(mergeable_count / run_count), _MIN_RUN_LENGTH)
    merged_boxes = list(_merge_runs(boxes, pinned_boxes, run_length))
    if len(merged_boxes) > MAX_UNFOLDED_NODES:
        # The modules are interleaved, so all runs are short. Sort by module and retry.
        boxes = sorted(
            boxes, key=lambda box: (box.phase, box.parent_path, box in pinned_boxes)
        )
        merged_boxes = list(_merge_runs(boxes, pinned_boxes, run_length))
    return merged_boxes


def _merge_runs(
    boxes: list[Box], pinned_boxes: set[Box], run_length: int
) -> Iterator[Box]:
    """Merge up to `run_length` consecutive boxes of one module, except `pinned_boxes`."""
    for (phase, parent_path, is_pinned), group in groupby(
        boxes, lambda box: (box.phase, box.parent_path, box in pinned_boxes)
    ):
        siblings, step = list(group), 1 if is_pinned else run_length
        # Align backward runs to the end, so that they mirror the forward runs.
        offset = -(-len(siblings) % step) if phase == "backward" else 0
        for start in range(offset, len(siblings), step):
            run = siblings[max(start, 0) : start + step]
            nodes = [node for box in run for node in box.nodes]
            modules = tuple(path for box in run for path in box.collapsed_modules)
            yield Box(phase, parent_path, nodes, modules)


def _build_context_boxes(
    nodes: list[Node], focused_nodes: set[Node], root_path: GroupPath
) -> list[Box]:
    """Group the external producers and users of `focused_nodes` into boxes, by module."""
    if len(focused_nodes) == len(nodes):
        return []
    boxes: dict[tuple[str, GroupPath, bool], Box] = {}
    visited = set()
    for node in nodes:
        for edge in node.input_edges:
            is_incoming = node in focused_nodes
            external = edge.source if is_incoming else node
            if is_incoming == (edge.source in focused_nodes) or external in visited:
                continue
            visited.add(external)
            ancestor_path = find_common_ancestor(external.module_path, root_path)
            path = external.module_path[: len(ancestor_path) + 1]
            box = Box(external.phase, (), [], (path,), is_context=True)
            key = external.phase, path, is_incoming
            boxes.setdefault(key, box).nodes.append(external)
    return list(boxes.values())
