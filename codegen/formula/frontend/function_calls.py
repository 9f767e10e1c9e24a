"""Lowers call expressions: of local functions, PyTorch's functions and built-ins."""

import ast
import contextlib
import functools
from collections.abc import Mapping, Sequence

from gradsmith.codegen.formula.frontend import (
    builtins,
    calls,
    containers,
    local_functions,
)
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.frontend.library import (
    einsum,
    python_builtins,
    tensor_methods,
)
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import torch_names
from gradsmith.codegen.spec.diagnostics import SpecError
from gradsmith.codegen.spec.model import Op
from gradsmith.codegen.spec.source_files import ATEN_SET, TORCH_SET
from gradsmith.codegen.spec.types import TENSOR

#: These prefixes are dropped from a name that is not one of PyTorch's callables.
_MODULE_PREFIXES = ("torch.ops.", "math.", *torch_names.MODULE_PREFIXES)
#: On numbers, these equal the function or constant of `math`.
_NUMPY_NAMES = frozenset(
    f"np.{name}"
    for name in [
        "pi",
        "e",
        "inf",
        "sqrt",
        "log",
        "log2",
        "log10",
        "exp",
        "sin",
        "cos",
        "tan",
        "prod",
    ]
)
#: On a sequence, each of these equals `torch.tensor` with this dtype.
_LEGACY_CONSTRUCTORS = {
    "torch.Tensor": "float32",
    "torch.FloatTensor": "float32",
    "torch.DoubleTensor": "float64",
    "torch.LongTensor": "int64",
}
#: NumPy's spellings, which PyTorch's bindings accept too.
_KEYWORD_ALIASES = {"axis": "dim", "keepdims": "keepdim"}


def _get_dotted_name(tree: ast.expr, env: Environment) -> str:
    """Return the qualified name in `tree`, or "" if it is an attribute of a value."""
    segments = []
    while isinstance(tree, ast.Attribute):
        segments.append(tree.attr)
        tree = tree.value
    if not isinstance(tree, ast.Name) or (segments and tree.id in env):
        return ""
    name = ".".join([tree.id, *reversed(segments)])
    if name in _NUMPY_NAMES:
        return f"math.{segments[0]}"
    return f"torch.{name}" if name.startswith("nn.functional.") else name


def get_unqualified_name(tree: ast.expr, env: Environment) -> str | None:
    """Return the name in `tree` without its module, or None for an attribute of a value."""
    name = _get_dotted_name(tree, env)
    return next(
        (name[len(prefix) :] for prefix in _MODULE_PREFIXES if name.startswith(prefix)),
        name or None,
    )


def is_function_name(tree: ast.expr, env: Environment) -> bool:
    """Return whether `tree` names a function of PyTorch."""
    return torch_names.find_canonical_name(_get_dotted_name(tree, env)) is not None


def lower_call(lowerer: ExpressionLowerer, tree: ast.Call, env: Environment) -> Node:
    function = tree.func
    local = env.get(function.id) if isinstance(function, ast.Name) else None
    if (
        isinstance(local, Node)
        and local.type == containers.FUNCTION
        or (not isinstance(function, ast.Name | ast.Attribute))
    ):
        callee = lowerer.lower(function, env)
        if callee.type != containers.FUNCTION:
            raise lowerer.make_type_error(function, "must be a function", callee)
        return local_functions.call_function_value(
            lowerer, tree, callee, *_lower_arguments(lowerer, tree, env, callee), env
        )
    if get_unqualified_name(function, env) is not None:
        if result := python_builtins.lower_special_form(lowerer, tree, env):
            return result
        return call_named_function(
            lowerer, tree, *_lower_arguments(lowerer, tree, env), env
        )
    assert isinstance(function, ast.Attribute)
    receiver = lowerer.lower(function.value, env)
    args, keywords = _lower_arguments(lowerer, tree, env)
    return _call_method(lowerer, tree, function.attr, [receiver, *args], keywords, env)


def _lower_arguments(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    env: Environment,
    callee: Node | None = None,
) -> tuple[list[Node], dict[str, Node]]:
    """Return the positional and the keyword arguments of `tree`.

    If the length of a starred argument is not constant, it and its neighbours of the same
    type become one list, which is how PyTorch's variadic functions also accept them.
    """
    args: list[Node] = []
    items = tree.args
    for index, item in enumerate(items):
        elements = containers.lower_elements(lowerer, tree, [item], env)
        if isinstance(elements, list):
            args += elements
        elif count := callee and local_functions.count_parameters(callee):
            args += containers.extract_elements(elements, count - len(items) + 1)
        else:
            start = len(args)
            while start and args[start - 1].type == elements.type.inner:
                start -= 1
            rest = containers.lower_elements(lowerer, tree, items[index + 1 :], env)
            packed = containers.concatenate(
                lowerer, tree, [args[start:], elements, rest]
            )
            args[start:] = [packed]
            break
    keywords = {}
    for keyword in tree.keywords:
        value = lowerer.lower(keyword.value, env)
        if keyword.arg is not None:
            keywords[keyword.arg] = value
        elif containers.is_dict(value):
            names = (key.attr for key in value.attr.nodes)
            keywords |= dict(zip(names, value.args, strict=True))
        else:
            raise lowerer.make_type_error(keyword.value, "must be a dict", value)
    return args, keywords


def call_named_function(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    args: list[Node],
    keywords: dict[str, Node],
    env: Environment,
) -> Node:
    """Call the function of a module, or the built-in, that `tree.func` names."""
    dotted_name = _get_dotted_name(tree.func, env)
    name = get_unqualified_name(tree.func, env) or ""
    is_own_op = name == dotted_name and bool(lowerer.scope.find_local_callables(name))
    if name == "einsum" and not is_own_op:
        return einsum.lower_einsum(lowerer, tree, args)
    if dotted_name in ("torch.tensor", "torch.as_tensor"):
        keywords = _normalize_keywords(keywords)
        return tensor_methods.lower_tensor_literal(lowerer, tree, name, args, keywords)
    if (
        dotted_name in _LEGACY_CONSTRUCTORS
        and args
        and args[0].type.required.element_types
    ):
        keywords["dtype"] = builtins.CONSTANTS[_LEGACY_CONSTRUCTORS[dotted_name]]
        return tensor_methods.lower_tensor_literal(lowerer, tree, name, args, keywords)
    if not is_own_op and (result := python_builtins.call(dotted_name, args, keywords)):
        return result
    if torch_name := torch_names.find_canonical_name(dotted_name):
        return lower_torch_call(lowerer, tree, torch_name, args, keywords)
    builtin = lowerer.call_builtin(name, args, keywords)
    return builtin or lowerer.call_function(tree, name, args, keywords)


def _call_method(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    name: str,
    args: list[Node],
    keywords: dict[str, Node],
    env: Environment,
) -> Node:
    """Call the method `name` of `args[0]`."""
    if containers.is_dict(args[0]) and not keywords:
        result = containers.call_dict_method(args[0], name, args[1:])
        if result is None:
            raise lowerer.make_syntax_error(tree)
        return result
    if args[0].type == TENSOR:
        if result := tensor_methods.lower_conversion(
            lowerer, tree, name, args, keywords
        ):
            return result
        if name == "new_tensor":
            return tensor_methods.lower_tensor_literal(
                lowerer, tree, name, args, keywords
            )
        if name in ("item", "tolist", "numpy"):
            fix = "keep it as a tensor; use `where` to select by its value"
            message = "a formula cannot read the values of a tensor into Python"
            raise lowerer.make_error(tree, message, fix)
        if tensor_methods.is_in_place(name) and torch_names.is_exported(
            f"Tensor.{name}"
        ):
            return tensor_methods.lower_in_place(
                lowerer,
                tree,
                args,
                keywords,
                env,
                lambda method: _call_method(lowerer, tree, method, args, keywords, env),
            )
    # opspecs/torch/ is defined in terms of the ATen set, which cannot call it back.
    if (
        args[0].type.required == TENSOR
        and lowerer.scope.namespace != ATEN_SET
        and torch_names.is_exported(f"Tensor.{name}")
        and name not in ("ndimension", "nelement")
    ):
        return lower_torch_call(lowerer, tree, f"Tensor.{name}", args, keywords)
    builtin = lowerer.call_builtin(name, args, keywords)
    return builtin or lowerer.call_function(tree, name, args, keywords)


def _normalize_keywords(keywords: Mapping[str, Node]) -> dict[str, Node]:
    """Return `keywords` as the specs spell them, without a default `requires_grad`."""
    return {
        _KEYWORD_ALIASES.get(name, name): (
            builtins.CONSTANTS["cpu"]
            if name == "device" and value.is_const("cpu")
            else value
        )
        for name, value in keywords.items()
        if not (name == "requires_grad" and value is builder.FALSE)
    }


def lower_torch_call(
    lowerer: ExpressionLowerer,
    tree: ast.Call,
    canonical_name: str,
    args: Sequence[Node],
    keywords: Mapping[str, Node],
) -> Node:
    """Lower a call of PyTorch's `canonical_name`.

    New ops and helpers of the user's specs are never candidates.
    """
    has_axis = canonical_name in torch_names.FUNCTIONS_WITH_AXIS
    keywords = keywords if has_axis else _normalize_keywords(keywords)
    if canonical_name == "torch.tensordot":
        args, keywords = _unpack_contracted_dims(args, keywords)
    module, _, name = canonical_name.partition(".")
    display_name = (
        f"torch.{canonical_name}"
        if module in torch_names.SUBMODULES
        else canonical_name
    )
    is_builtin = canonical_name in torch_names.FORMULA_BUILTINS
    if is_builtin and (result := lowerer.call_builtin(name, args, keywords)):
        return result
    candidates = [
        op
        for lookup_name in torch_names.list_lookup_names(canonical_name)
        for op in lowerer.scope.find_callables(lookup_name)
    ]
    alternative = _suggest_unqualified_call(lowerer, name, candidates)
    if not candidates:
        raise lowerer.make_error(
            tree,
            f"PyTorch's `{display_name}` is not supported in formulas"
            + " with these arguments" * is_builtin,
            alternative or _suggest_rewrite(name),
        )
    call_overloads = functools.partial(
        calls.call_overloads,
        lowerer.context,
        display_name,
        args=args,
        keywords=keywords,
        location=lowerer.get_location(tree),
        alternative=alternative,
        accepts_input_keyword=True,
    )
    result = call_overloads(candidates)
    # A constant flag, such as `return_indices`, selects an overload with other results.
    for candidate in candidates if _is_unsupported(result) else ():
        with contextlib.suppress(SpecError):
            if not _is_unsupported(other_result := call_overloads([candidate])):
                return other_result
    # A call inside opspecs/torch/ passes the failure on, to be reported at the user's call.
    is_user_call = lowerer.scope.namespace != TORCH_SET
    if (
        is_user_call
        and result.kind is OpKind.FAIL
        and all(arg.kind is not OpKind.FAIL for arg in args)
    ):
        raise lowerer.make_error(
            tree, f"`{display_name}` does not support these arguments", result.attr
        )
    return result


def _unpack_contracted_dims(
    args: Sequence[Node], keywords: Mapping[str, Node]
) -> tuple[Sequence[Node], Mapping[str, Node]]:
    """Pass a pair of lists in `dims` of `tensordot` as two arguments, as ATen takes it."""
    dims = keywords.get("dims", args[2] if len(args) == 3 else None)
    if dims is None or dims.kind is not OpKind.TUPLE:
        return args, keywords
    other_keywords = {name: keywords[name] for name in keywords if name != "dims"}
    return [*args[:2], *dims.args], other_keywords


def _is_unsupported(result: Node) -> bool:
    values = result.args if result.kind is OpKind.TUPLE else (result,)
    return any(value.kind is OpKind.FAIL for value in values)


def _suggest_unqualified_call(
    lowerer: ExpressionLowerer, name: str, candidates: Sequence[Op]
) -> str:
    """Return a fix that names the function `name` resolves to unqualified, or ""."""
    if name in lowerer.scope.invalid_entries:
        if not candidates:
            raise SpecError()
        return ""
    for op in lowerer.scope.find_callables(name):
        if op not in candidates and op not in lowerer.context.inlining_stack:
            signature = f"{name}{op.signature.args_text}"
            return f"for the specs' own `{signature}`, write `{name}(...)` unqualified"
    if name in builtins.FUNCTION_NAMES:
        return f"for the built-in on numbers and lists, write `{name}(...)` unqualified"
    return ""


def _suggest_rewrite(name: str) -> str:
    if name.endswith("_"):
        return f"assign the result of `{name[:-1]}`"
    return "write it with the ops that `gradsmith ops` lists"
