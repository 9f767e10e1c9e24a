"""Specs of correct ops that are hard to verify, and of ops with incorrect gradients."""


def format_spec(name, args, formula, gradient=None, keys=(), gradient_keys=()):
    """Return the YAML of an op, and of its backward op if `gradient` is not None."""
    lines = [f"- op: {name}", f"args: ({args})", *keys]
    if formula:
        lines += ["composite: |", *(f"  {line}" for line in formula.split("; "))]
    if gradient is None:
        return "\n  ".join(lines) + "\n"
    rule = [f"- backward_op: {name}_grad", *gradient_keys, "composite: |"]
    rule += [f"  {line}" for line in gradient.split("; ")]
    lines.append(f"backward: {name}_grad")
    return "\n  ".join(lines) + "\n" + "\n  ".join(rule) + "\n"


UNARY, BINARY = "Tensor x", "Tensor x, Tensor y"
EXTERNAL_KERNEL = "kernel: {func: verify_kernels.cube}"

CORRECT_OPS = {
    "kinks": (BINARY, "out = maximum(abs(x), y) + relu(x) + clamp(y, -1, 1)"),
    "steps": (UNARY, "out = floor(x * 3) * x + sign(x)"),
    "ties": (UNARY, "out = amax(x, [-1], True) * median(x)"),
    "kinks_that_cancel": (UNARY, "out = abs(x) * abs(x)"),
    "poles": (BINARY, "out = x / y + tan(x)"),
    "positive": (BINARY, "out = log(x) * sqrt(y)"),
    "unit_interval": (UNARY, "out = log(x) - log1p(-x)"),
    "float32_internally": (UNARY, "out = sin(x.float()).to(x.dtype)"),
    "straight_through": (UNARY, "out = x + detach(round(x) - x)"),
    "masks_scores": (UNARY, "out = where(triu(ones_like(x), 1) > 0, -inf, x)"),
    "product": ("Tensor x, Tensor w, Tensor? b = None", "y = bmm(x, w); out = y if b is None else y + b"),
    "lookup": ("Tensor table, Tensor rows", "out = tanh(index_select(table, 0, rows))"),
    "selected": ("Tensor selector, Tensor x", "out = where(selector, x * x, 0)"),
    "reduced": ("Tensor x, int dim, bool keep", "out = logsumexp(x, [dim], keep)"),
    "concatenated": ("Tensor[] tensors, int dim = 0", "out = exp(cat(tensors, dim))"),
    "factor": (UNARY, "out = cholesky(x)"),
    "noisy": (UNARY, "noise = rand(x.shape, dtype=x.dtype); out = x * x * noise", None, ["output: Tensor(out), Tensor(noise)", "intermediate: noise"]),
    "wrapped": (UNARY, "out = x * x * x", "x_grad = 3 * x * x * out_grad", [EXTERNAL_KERNEL]),
    "surrogate": (UNARY, "out = sign(x)", "x_grad = out_grad", [], ["surrogate: true"]),
    "limited": (UNARY, "out = x * x", "x_grad = 2 * detach(x) * out_grad", [], ["max_order: 1"]),
    "discrete": (BINARY, "out = (x > y).to(int64)"),
    "flat": (UNARY, "out = floor(x)"),
    "overwrites": ("Tensor x, Tensor index, Tensor y", "out = scatter(x, -1, index, y * y)"),
    "cosine_clamped_norms": (BINARY, "out = sum(x * y, [-1]) / (clamp(norm(x, 2, [-1]), min=1e-8) * clamp(norm(y, 2, [-1]), min=1e-8))"),
    "cosine_clamped_product": (BINARY, "out = sum(x * y, [-1]) * rsqrt(clamp(sum(x * x, [-1]) * sum(y * y, [-1]), min=1e-16))"),
    "normalize_clamped": (UNARY, "out = x / clamp(norm(x, 2, [-1], True), min=1e-12)"),
    "rescale_clamped": (UNARY, "length = norm(x, 2, [-1], True); out = x * tanh(length) / clamp(length, min=1e-10)"),
    "detaches_one_factor": (BINARY, "out = sin(x + detach(round(x) - x)) * y * detach(y)"),
    "written_for_detach": (UNARY, "out = x * detach(x)", "x_grad = detach(x) * out_grad"),
    "needs_ranks_and_sizes": ("Tensor x, Tensor w, Tensor b, Tensor index, Tensor points", "i, f, g = addmm(b, x.reshape([-1, 5]), w).unbind(1); out = linalg_cross(points, points * points, dim=2) * (i * f * g).index_select(0, index).sum()"),
    "saturates": (UNARY, "out = tanh(exp(x))"),
    "singular_at_zero": (BINARY, "out = x * sqrt(sum(y * y))"),
    "hinted": (UNARY, "out = log(x - 100)", None, ["verify: {x: {range: [101, 102]}}"]),
}  # fmt: skip

#: The first field is the name of the check that must fail.
INCORRECT_OPS = {
    "sign_flipped": ("first order", UNARY, "out = cos(x)", "x_grad = sin(x) * out_grad"),
    "doubled": ("first order", UNARY, "out = x * x", "x_grad = 4 * x * out_grad"),
    "small_relative_error": ("first order", UNARY, "out = x * x", "x_grad = 2.001 * x * out_grad"),
    "detached": ("second order", UNARY, "out = x * x", "x_grad = 2 * detach(x) * out_grad"),
    "wrong_curvature_at_zero": ("second order", UNARY, "out = x * x", "x_grad = where(x == 0, 0, 2 * x) * out_grad"),
    "omits_scale": ("first order", "Tensor x, double s = 1.0", "out = x * s", "x_grad = out_grad"),
    "second_input": ("first order", BINARY, "out = x * y", "x_grad = y * out_grad; y_grad = y * out_grad"),
    "when_absent": ("first order", "Tensor x, Tensor? w = None", "out = 2 * x if w is None else x + w", "x_grad = out_grad; w_grad = out_grad"),
    "only_negative": ("first order", UNARY, "out = abs(x)", "x_grad = out_grad"),
    "nan_at_zero": ("first order", UNARY, "out = x * x", "x_grad = 2 * out / x * out_grad"),
    "huge_at_zero": ("first order", UNARY, "out = sin(x)", "x_grad = where(x == 0, 1e8, cos(x)) * out_grad"),
    "zero_at_zero": ("first order", UNARY, "out = exp(x) - 1", "x_grad = where(x == 0, 0, exp(x)) * out_grad"),
    "overflows": ("first order", UNARY, "out = sigmoid(x)", "x_grad = out_grad * exp(x) / (1 + exp(x)) ** 2"),
    "kinked_at_zero": ("first order", UNARY, "out = clamp(x, min=0) + log1p(exp(-abs(x)))"),
    "untransposed": ("first order", BINARY, "out = mm(x, y)", "x_grad = mm(out_grad, y); y_grad = mm(t(x), out_grad)"),
    "differs_from_kernel": ("kernel against composite", UNARY, "out = x * x", None, [EXTERNAL_KERNEL]),
    "differs_from_invoke": ("Python composite against Python kernel", UNARY, "out = tanh(x)", "x_grad = out_grad * (1 - out)", [], ["invoke: aten.tanh_backward(out_grad, out)"]),
    "reads_needs": ("stopped inputs", BINARY, "out = x + y", "x_grad = out_grad if needs(y) else -out_grad; y_grad = out_grad"),
    "reads_strides": ("strided", UNARY, "out = 2 * x", "x_grad = out_grad * (1 + x.stride()[-1])", ["verify: {x: {shape: [3, 4]}}"]),
    "wrong_beside_detach": ("first order", BINARY, "out = detach(x) * y * y", "y_grad = detach(x) * y * out_grad"),
    "calls_wrong_op": ("it calls `doubled`", UNARY, "out = sin(doubled(x))"),
    "wrong_beside_zeros": ("first order", BINARY, "out = x * 2", "x_grad = where(sum(abs(y)) == 0, 3, 2) * out_grad; y_grad = None"),
    "singular_and_wrong": ("it calls `wrong_beside_zeros`", BINARY, "out = wrong_beside_zeros(x, y) + sum(y * y) * sqrt(sum(y * y))"),
    "cancels": ("float32 against float64", UNARY, "out = x", "x_grad = out_grad * ((x + 100000) - 100000 - x + 1)"),
}  # fmt: skip

_NO_VALID_INPUT_SPEC = format_spec("unreachable", UNARY, "out = log(x - 100)")

SPECS = "\n".join(
    [
        *(format_spec(name, *fields) for name, fields in CORRECT_OPS.items()),
        *(format_spec(name, *fields[1:]) for name, fields in INCORRECT_OPS.items()),
        _NO_VALID_INPUT_SPEC,
    ]
)
