"""Creates GraphModules from printed source, maps their lines to nodes, and saves them."""

import inspect
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.fx.graph import PythonCode

from gradsmith.internals.compatibility import import_private_name
from gradsmith.internals.patching import replace_attribute


def index_nodes_by_line(module: fx.GraphModule) -> dict[int, fx.Node]:
    """Map each line of `module.code`, counted from its `def`, to the node that it runs."""
    nodes = list(module.graph.nodes)
    line_map = module._lineno_map or {}
    return {line: nodes[index] for line, index in line_map.items() if index is not None}


def append_node(
    graph: fx.Graph,
    name: str,
    opcode: str,
    target: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    meta: dict[str, Any],
) -> fx.Node:
    """Like `graph.create_node`, without its slow checks. `name` must be valid and unused."""
    node = fx.Node(graph, name, opcode, target, args, kwargs)
    object.__setattr__(node, "meta", meta)  # `Node.__setattr__` would reindex the node
    namespace = graph._graph_namespace
    namespace._used_names.add(name)
    namespace._obj_to_name[node] = name
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


class _LazyForward:
    """A `forward` that is compiled on first access, since many graphs are never run."""

    def __init__(self, source: str, global_names: dict[str, Any]) -> None:
        self._source, self._globals = source, global_names

    @cached_property
    def _function(self) -> Any:
        return fx.graph_module._forward_from_src(self._source, self._globals)

    def __get__(self, module: Any, owner: Any = None) -> Any:
        return self._function.__get__(module, owner)


def create_graph_module(
    graph: fx.Graph, source: str, global_names: dict[str, Any], class_name: str
) -> fx.GraphModule:
    """Return a GraphModule of `graph` whose code is `source` until it is recompiled."""
    stub = PythonCode("def forward(self): pass", {}, None)
    with replace_attribute(graph, "python_code", lambda *args, **kwargs: stub):
        module: Any = fx.GraphModule({}, graph, class_name)
    module._code, type(module).forward = source, _LazyForward(source, global_names)
    return module  # type: ignore[no-any-return]


def compile_with_inductor(
    module: fx.GraphModule, example_inputs: list[Any], options: dict[str, Any]
) -> Any:
    """Return Inductor's function for a copy of `module`, through its cache of graphs."""
    return import_private_name("torch._inductor:standalone_compile")(
        module,
        example_inputs,
        dynamic_shapes="from_example_inputs",
        options={"config_patches": options},
    )


def save_exported_program(program: Any, file: Any, extra_files: dict[str, str]) -> None:
    """Call `torch.export.save`, without a self-test that takes over half of its time.

    The serializer puts a deep copy of the program in canonical form, and discards it.
    """
    serializer = inspect.getmodule(
        import_private_name("torch._export.serde.serialize.canonicalize")
    )
    with replace_attribute(serializer, "canonicalize", lambda program, *_: program):
        torch.export.save(program, file, extra_files=extra_files)
