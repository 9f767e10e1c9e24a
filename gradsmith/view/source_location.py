"""Finds the module and the line of user code that each node was traced from."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, takewhile
from operator import attrgetter

import torch
from torch import fx

from gradsmith.view.diagram import STATE_KINDS, GroupPath, Node

# Excludes <eval_with_key> frames: FX generates that code, and it is in no file.
_FRAME_PATTERN = re.compile(
    r'^\s*File "(?!<eval_with_key>)(.*)", line (\d+)', re.MULTILINE
)
_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
_DYNAMO_PATH_SYNTAX = frozenset({"L", "self", "getattr", "_modules"})


@lru_cache(maxsize=4096)
def split_module_path(path: str) -> GroupPath:
    """Split a dotted name, or a Dynamo source expression, into its segments."""
    if path.startswith(("L['", "getattr(")):
        # Dynamo records an expression, such as L['self']._modules['layers'][0].
        tokens = re.findall(r"\w+", path)
        return tuple(token for token in tokens if token not in _DYNAMO_PATH_SYNTAX)
    return tuple(filter(None, path.split(".")))


def get_module_path(node: fx.Node) -> GroupPath:
    """Return the path of the innermost module that ran `node`, or () if unknown."""
    if module_stack := node.meta.get("nn_module_stack"):
        innermost_entry = next(reversed(module_stack.values()))
        if isinstance(innermost_entry, tuple):
            return split_module_path(innermost_entry[0])
    return split_module_path(str(node.target)) if node.op == "call_module" else ()


def get_source_location(node: fx.Node) -> tuple[str, int] | None:
    """Return the file name and line number from the stack trace of `node`, if any."""
    stack_trace = node.meta.get("stack_trace")
    return _find_innermost_user_frame(stack_trace) if stack_trace else None


@lru_cache(maxsize=4096)
def _find_innermost_user_frame(stack_trace: str) -> tuple[str, int] | None:
    """Return the last frame outside torch, or the last frame if all are inside torch."""
    frames = [(file, int(line)) for file, line in _FRAME_PATTERN.findall(stack_trace)]
    user_frames = [
        (file, line) for file, line in frames if not file.startswith(_TORCH_DIRECTORY)
    ]
    return (user_frames or frames)[-1] if frames else None


def find_common_ancestor(first: GroupPath, second: GroupPath) -> GroupPath:
    """Return the longest common prefix of two module paths."""
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return tuple(segment for segment, _ in pairs)


def infer_module_paths(nodes: Sequence[Node]) -> None:
    """Set `module_path` on the ops of a graph that records it only for model state.

    An op that reads a parameter or computes its gradient gets the parameter's module.
    The ops between two such ops get the common ancestor of both modules. A backward op
    with a forward node gets the module of that node.
    """
    ops = [node for node in nodes if node.kind == "op"]
    subgraphs = [node.subgraph for node in nodes if node.subgraph is not None]
    inner_ops = [op for graph in subgraphs for op in graph.nodes if op.kind == "op"]
    has_recorded_paths = any(op.module_path for op in ops + inner_ops)
    if has_recorded_paths or not any(node.module_path for node in nodes):
        return
    state_user_paths = _map_state_users_to_modules(nodes)
    for _, phase_ops in groupby(ops, attrgetter("phase")):
        previous_path: GroupPath = ()
        pending_ops: list[Node] = []
        for op in phase_ops:
            if op in state_user_paths:
                op.module_path = state_user_paths[op]
                for pending_op in pending_ops:
                    pending_op.module_path = find_common_ancestor(
                        previous_path, op.module_path
                    )
                previous_path, pending_ops = op.module_path, []
            else:
                pending_ops.append(op)
    paths_by_name = {op.name: op.module_path for op in ops}
    for op in ops:
        op.module_path = paths_by_name.get(op.forward_node_name or "", op.module_path)


def _map_state_users_to_modules(nodes: Sequence[Node]) -> dict[Node, GroupPath]:
    """Map each node that reads model state or computes its gradient to that module."""
    module_paths: dict[Node, GroupPath] = {}
    state_aliases = {
        node for node in nodes if node.kind in STATE_KINDS and node.module_path
    }
    for node in nodes:
        for source, _, _ in node.input_edges:
            if node.kind == "gradient" and node.module_path:
                module_paths.setdefault(source, node.module_path)
            elif source in state_aliases:
                source_path = module_paths.get(source, source.module_path)
                module_paths.setdefault(node, source_path)
                if node.is_view:
                    state_aliases.add(node)
    # Include their view operands, such as the flattened input of a linear layer.
    for node, module_path in list(module_paths.items()):
        for source, _, _ in node.input_edges:
            if source.is_view:
                module_paths.setdefault(source, module_path)
    return module_paths
