"""The names of PyTorch and Python whose result may share memory with an argument."""

import ast

#: Several elements of their result may have one address.
EXPANDING_FUNCTIONS = ("expand", "expand_as", "broadcast_to")
#: The functions and methods whose result may share memory with their first argument.
VIEW_FUNCTIONS = frozenset(
    (
        *EXPANDING_FUNCTIONS,
        *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel"),
        *("squeeze", "unsqueeze", "transpose", "t", "adjoint", "permute", "movedim"),
        *("moveaxis", "swapaxes", "swapdims", "narrow", "select", "slice", "diagonal"),
        *("unfold", "as_strided", "unbind", "chunk", "split", "split_with_sizes"),
        *("tensor_split", "hsplit", "vsplit", "dsplit", "unsafe_chunk", "unsafe_split"),
        *("detach", "alias", "positive", "contiguous", "sum_to_size", "as_tensor"),
        *("to", "type", "type_as", "cpu", "cuda"),
        *("float", "double", "half", "bfloat16"),
        *("long", "int", "short", "char", "byte", "bool", "cfloat", "cdouble"),
        *("view_as_real", "view_as_complex", "real", "imag", "conj", "conj_physical"),
        *("resolve_conj", "resolve_neg", "matrix_transpose"),
    )
)
#: The functions whose result holds the tensors of all their arguments, or views of them.
CONTAINER_FUNCTIONS = (
    *("list", "tuple", "reversed", "zip", "enumerate"),
    *("dict", "get", "items", "values"),
    *("broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d"),
)
VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag", "data", "values", "indices")
METADATA_NAMES = ("shape", "ndim", "dtype", "device", "size", "dim", "numel")


def is_einsum_view(name: str, call: ast.Call) -> bool:
    """Return whether `call` is an `einsum` of one operand that sums over no subscript."""
    match name, call.args:
        case "einsum", [ast.Constant(str(equation)), *_] if "," not in equation:
            operand, arrow, result = equation.replace(" ", "").partition("->")
            return not arrow or set(operand) == set(result)
    return False
