"""Symbolic sizes: their symbols, the nodes that compute them, and their guards."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from gradsmith import internals
from gradsmith.errors import GradsmithError, GuardError, SpecialSize, UnsupportedError
from gradsmith.graph.ir.graph import Graph, GraphArgument
from gradsmith.graph.ir.layout import SYMBOLIC_TYPES, Layout, compute_dense_strides
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import Operator, aten, get_operator
from gradsmith.graph.ir.traversal import collect_leaves, map_leaves
from gradsmith.graph.shapes import inference
from gradsmith.graph.shapes import rules as shape_rules
from gradsmith.graph.shapes.dynamic_dims import DynamicDim, match_affine
from gradsmith.graph.shapes.monomials import Monomials

_SYM_SIZE = get_operator(aten.sym_size.int)
_ASSERT = get_operator(aten._assert_scalar.default)
_GENERIC_SIZES = (2, 3, 17, 1_000_003)
_MAX_RESOLVED_LAYOUTS = 1024
#: The Python function for each kind of SymPy expression.
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Abs": operator.abs,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": torch.sym_not,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
}


class _ShapeEnvironment(ShapeEnv):
    #: Whether a data-dependent size may be assumed to be an arbitrary integer above 1.
    is_generic = False

    def evaluate_sym_node(self, sym_node: Any, fallback_value: Any = None) -> Any:
        expr = sym_node.expr
        is_undecided = sym_node.pytype is bool and sym_node.hint is None
        if is_undecided and self.is_generic:
            unbacked_symbols = sorted(
                filter(self.is_unbacked_symint, expr.free_symbols), key=str
            )
            outcomes = {
                expr.subs(
                    {
                        symbol: size + 2 * index
                        for index, symbol in enumerate(unbacked_symbols)
                    }
                )
                for size in _GENERIC_SIZES
            }
            if outcomes in ({sympy.true}, {sympy.false}):
                return outcomes.pop()
        elif (
            is_undecided
            and fallback_value is None
            and self._is_unbacked_comparison(expr)
        ):
            # Losses compare the sizes of `x[mask]` and `y[mask]`. Assert it at run time.
            self.guard_or_defer_runtime_assert(sympy.Eq(*expr.args), "equal counts")
            return isinstance(expr, sympy.Eq)
        return super().evaluate_sym_node(sym_node, fallback_value)

    def _is_unbacked_comparison(self, expr: Any) -> bool:
        return isinstance(expr, (sympy.Eq, sympy.Ne)) and all(
            side.is_Symbol and self.is_unbacked_symint(side) for side in expr.args
        )


class SymbolicSizes:
    """The size symbols of one program, with their shape environment and guards."""

    def __init__(self) -> None:
        self.env = _ShapeEnvironment(duck_shape=False)
        self.mode = internals.fake_tensors.make_fake_mode(self.env)
        self._roots: dict[str, tuple[Any, Any, DynamicDim]] = {}
        #: The dynamic dimensions, by argument path and dimension.
        self._declared: dict[str, dict[int, DynamicDim]] = {}
        #: The indices of the guards added by shape functions or gradient rules.
        self._incidental: set[int] = set()
        self._monomials = Monomials()
        self._shape_cache: dict[Any, Any] = {}
        self._resolved_layouts: dict[Any, list[Any]] = {}

    # Symbols

    def make_dynamic_layout(
        self, path: str, layout: Layout, dims: dict[int, DynamicDim]
    ) -> Layout:
        """Return a dense layout in the dimension order of `layout`, with `dims` symbolic."""
        self._declared[path] = dims
        shape = [
            (
                self._make_size(f"{path}.shape[{dim}]", size, dims[dim])
                if dim in dims
                else size
            )
            for dim, size in enumerate(layout.shape)
        ]
        order = None if layout.has_internal_overlap() else layout.get_dim_order()[::-1]
        stride = compute_dense_strides(shape, order)
        return Layout(tuple(shape), stride, layout.dtype, layout.device)

    def make_dynamic_number(
        self, path: str, example: int, dims: dict[int, DynamicDim]
    ) -> Any:
        """Return the SymInt for the integer argument at `path`."""
        self._declared[path] = dims
        return self._make_size(path, example, dims[0])

    def _make_size(self, path: str, example: int, dynamic_dim: DynamicDim) -> Any:
        hint = _solve_root(path, example, dynamic_dim)
        if dynamic_dim.name not in self._roots:
            # A hint of 0 or 1 would specialize the size. No values are read, so use 2.
            source = internals.fake_tensors.make_size_source(f"size{len(self._roots)}")
            symbol = self.env.create_symbol(max(hint, 2), source, DimDynamic.DYNAMIC)
            self.env.constrain_symbol_range(
                symbol, max(dynamic_dim.low, 2), dynamic_dim.high or math.inf
            )
            size = self.env.create_symintnode(symbol, hint=max(hint, 2))
            self._roots[dynamic_dim.name] = symbol, size, dynamic_dim
            self._monomials.add(symbol, size)
        return self._roots[dynamic_dim.name][1] * dynamic_dim.scale + dynamic_dim.shift

    def add_runtime_asserts(self, graph: Graph) -> None:
        """Append to `graph` an assertion for each assumption on data-dependent sizes.

        Raise GradsmithError if a required dynamic dimension was specialized.
        """
        for name, (symbol, _, dynamic_dim) in self._roots.items():
            if dynamic_dim.required and (size := self.env.replace(symbol)).is_number:
                raise GradsmithError(
                    f"dynamic_shapes lets `{name}` vary, but the model works only when it "
                    f"is {size}. Mark every size that must equal it, or leave it static."
                )
        for checks in self.env.deferred_runtime_asserts.values():
            for check in checks:
                condition = self._record_expression(graph, check.expr)
                message = f"The graph assumes {check.expr} of sizes that depend on data"
                args, inputs = [condition, message], collect_leaves(Value, condition)
                graph.steps.append(Node(_ASSERT, args, {}, inputs, graph.provenance))

    @contextmanager
    def assume_generic(self) -> Iterator[None]:
        """Assume data-dependent sizes exceed 1; gradient formulas also hold for 0 and 1."""
        with (
            internals.patching.replace_attribute(self.env, "is_generic", True),
            self._mark_guards_incidental(),
        ):
            yield

    @contextmanager
    def _mark_guards_incidental(self) -> Iterator[None]:
        start = len(self.env.guards)
        yield
        self._incidental.update(range(start, len(self.env.guards)))

    # Nodes

    def infer(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], key: Any
    ) -> Any:
        """Return the result of `op` with Layouts in place of tensors, cached under `key`."""
        symbolic_key = inference.make_symbolic_key(key)
        if symbolic_key in self._shape_cache:
            return self._shape_cache[symbolic_key]
        if not (op.reads_values or collect_leaves((*SYMBOLIC_TYPES, Value), key)):
            with suppress(inference.DataDependentError):
                return inference.infer_static(op, args, kwargs, key)
        if (result := self._monomials.infer(op, args, kwargs)) is not None:
            self._shape_cache[symbolic_key] = result
            return result
        fresh_symbols = self.env.pending_fresh_unbacked_symbols
        fresh_symbols.clear()
        with self._mark_guards_incidental():
            result = _infer_convolution(op, args, kwargs)
            if result is None:
                result = inference.infer_with_fakes(self.mode, op, args, kwargs)
        if op.name != "aten::_local_scalar_dense":
            result = map_leaves(Layout, _fold_constant_sizes, result)
        if not fresh_symbols:
            self._shape_cache[symbolic_key] = result
        return result

    def define_symbols(self, graph: Graph, values: Sequence[Value]) -> None:
        """Record the nodes that read each symbol that first appears in `values`."""
        for value in values:
            sizes: Sequence[Any] = (
                value.layout.shape if value.layout else [value.number]
            )
            for dim, size in enumerate(sizes):
                if type(size) is int:
                    continue
                expr = size.node.expr
                if expr in graph.numbers:
                    continue
                if (affine := match_affine(expr)) is None:
                    continue
                symbol, scale, shift = affine
                if symbol in graph.numbers:
                    continue
                symbol_value = (
                    _record_number(graph, _SYM_SIZE, [value, dim], size)
                    if value.layout
                    else value
                )
                if shift:
                    symbol_value = _record_function(
                        graph, operator.sub, symbol_value, shift
                    )
                if scale != 1:
                    symbol_value = _record_function(
                        graph, operator.floordiv, symbol_value, scale
                    )
                graph.numbers[symbol] = symbol_value

    def get_value(self, graph: Graph, number: Any) -> Any:
        """Return the Value or constant for `number`, recording its computation if needed."""
        return self._record_expression(graph, number.node.expr)

    def record_constant(self, graph: Graph, number: Any) -> Value:
        return _record_function(graph, operator.pos, number)

    def _record_expression(self, graph: Graph, expr: Any) -> Any:
        if expr in (sympy.true, sympy.false):
            return bool(expr)
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        if expr not in graph.numbers:
            function = SIZE_FUNCTIONS.get(type(expr).__name__)
            if function is None:
                raise UnsupportedError(
                    f"{graph.provenance}: a graph cannot compute the size {expr}."
                )
            operands = [
                self._record_expression(graph, operand) for operand in expr.args
            ]
            if len(operands) == 1:
                graph.numbers[expr] = _record_function(graph, function, *operands)
            else:
                graph.numbers[expr] = reduce(
                    lambda a, b: _record_function(graph, function, a, b), operands
                )
        return graph.numbers[expr]

    # Guards

    def resolve_layouts(
        self, arguments: Sequence[GraphArgument], runtime_inputs: Sequence[Any]
    ) -> list[Any]:
        """Return the static layout that each of `runtime_inputs` must have.

        Raise GuardError if their sizes violate a guard.
        """
        dynamic_sizes = []
        for argument, item in zip(arguments, runtime_inputs, strict=True):
            if argument.kind == "input" and (
                dims := self._declared.get(str(argument.target))
            ):
                name, layout = argument.target, argument.value.layout
                if layout is None:
                    dynamic_sizes.append((str(name), item, dims[0]))
                    continue
                if item.ndim != len(layout.shape):
                    raise GuardError(
                        f"`{name}` has {item.ndim} dimensions", str(len(layout.shape))
                    )
                dynamic_sizes += [
                    (f"{name}.shape[{d}]", item.shape[d], dims[d]) for d in dims
                ]
        key = (
            len(self.env.guards),
            len(arguments),
            *[size for _, size, _ in dynamic_sizes],
        )
        if key not in self._resolved_layouts:
            if len(self._resolved_layouts) >= _MAX_RESOLVED_LAYOUTS:
                self._resolved_layouts.clear()
            symbol_values = self._check_guards(dynamic_sizes)
            self._resolved_layouts[key] = [
                argument.value.layout
                and _evaluate_layout(argument.value.layout, symbol_values)
                for argument in arguments
            ]
        return self._resolved_layouts[key]

    def encode_guards(self) -> list[tuple[str, Any]]:
        """Return the text of each guard, and its form for `evaluate_encoded_guard`."""
        names = {symbol: name for name, (symbol, _, _) in self._roots.items()}

        def encode(expr: Any) -> Any:
            if expr.is_Number:
                return int(expr) if expr.is_Integer else float(expr)
            return names.get(expr) or [type(expr).__name__, *map(encode, expr.args)]

        named_symbols = {symbol: sympy.Symbol(name) for symbol, name in names.items()}
        return [
            (str(guard.expr.xreplace(named_symbols)), encode(guard.expr))
            for guard in self.env.guards
            if guard.expr.free_symbols and guard.expr.free_symbols <= names.keys()
        ]

    def _check_guards(
        self, dynamic_sizes: Sequence[tuple[str, int, DynamicDim]]
    ) -> dict[Any, Any]:
        symbol_values: dict[Any, Any] = {}
        paths: dict[Any, str] = {}
        for path, size, dynamic_dim in dynamic_sizes:
            root = sympy.Integer(_solve_root(path, size, dynamic_dim))
            symbol = self._roots[dynamic_dim.name][0]
            first = paths.setdefault(symbol, path)
            if symbol_values.setdefault(symbol, root) != root:
                raise GuardError(
                    f"`{path}` is {size}", f"a size that agrees with `{first}`"
                )
        for symbol, root in symbol_values.items():
            if root < 2:
                raise SpecialSize(f"`{paths[symbol]}` is {root}", "sizes of at least 2")
        for index, guard in enumerate(self.env.guards):
            symbols = guard.expr.free_symbols
            if symbols <= symbol_values.keys() and not guard.expr.xreplace(
                symbol_values
            ):
                sizes = ", ".join(
                    f"`{paths[symbol]}` is {symbol_values[symbol]}"
                    for symbol in symbols
                )
                named_symbols = {
                    symbol: sympy.Symbol(paths[symbol]) for symbol in symbols
                }
                error_type = SpecialSize if index in self._incidental else GuardError
                raise error_type(
                    sizes, f"sizes where {guard.expr.xreplace(named_symbols)}"
                )
        return symbol_values


def evaluate_encoded_guard(encoded: Any, sizes: dict[str, Any]) -> Any:
    """Evaluate a number, a name in `sizes`, or a list of a function's name and operands."""
    if not isinstance(encoded, list):
        return sizes[encoded] if isinstance(encoded, str) else encoded
    function = SIZE_FUNCTIONS[encoded[0]]
    operands = [evaluate_encoded_guard(operand, sizes) for operand in encoded[1:]]
    return function(*operands) if len(operands) == 1 else reduce(function, operands)


def _infer_convolution(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Use the shape rule, since PyTorch's shape function guards on kernel selection."""
    if op.name not in ("aten::convolution", "aten::convolution_backward"):
        return None
    if any(
        x.layout and x.layout.device.type != "cpu" for x in collect_leaves(Value, args)
    ):
        return None
    layout_arguments = map_leaves(
        Value, lambda value: value.layout or value.number, (args, kwargs)
    )
    return shape_rules.apply_rule(op, *layout_arguments)


def _solve_root(path: str, size: int, dynamic_dim: DynamicDim) -> int:
    """Return the root symbol's value for `size`. Raise GuardError if it is out of range."""
    root, remainder = divmod(size - dynamic_dim.shift, dynamic_dim.scale)
    if (
        remainder
        or root < dynamic_dim.low
        or (dynamic_dim.high is not None and root > dynamic_dim.high)
    ):
        constraint = f"{dynamic_dim.low} <= {dynamic_dim.name}" + (
            f" <= {dynamic_dim.high}" if dynamic_dim.high else ""
        )
        if (dynamic_dim.scale, dynamic_dim.shift) != (1, 0):
            constraint = f"{dynamic_dim.scale} * {dynamic_dim.name} + {dynamic_dim.shift} with {constraint}"
        raise GuardError(f"`{path}` is {size}", constraint)
    return root


def _evaluate_layout(layout: Layout, symbol_values: dict[Any, Any]) -> Layout:
    def evaluate_size(size: Any) -> int:
        return int(size.node.expr.xreplace(symbol_values))

    return Layout(*map_leaves(SYMBOLIC_TYPES, evaluate_size, layout))


def _fold_constant_sizes(layout: Layout) -> Layout:
    """Return `layout` with each SymInt that is a constant replaced by an int."""

    def fold_size(size: Any) -> Any:
        return int(size.node.expr) if size.node.expr.is_number else size

    return Layout(*map_leaves(SYMBOLIC_TYPES, fold_size, layout))


def _record_function(graph: Graph, function: Callable[..., Any], *args: Any) -> Value:
    numbers = map_leaves(Value, lambda value: value.number, args)
    symbolic = torch.sym_sqrt if function is math.sqrt else function
    return _record_number(graph, get_operator(function), list(args), symbolic(*numbers))


def _record_number(graph: Graph, op: Operator, args: list[Any], number: Any) -> Value:
    node = Node(op, args, {}, collect_leaves(Value, args), graph.provenance)
    value = node.result = Value(None, node)
    value.number = number
    node.outputs.append(value)
    graph.steps.append(node)
    return value
