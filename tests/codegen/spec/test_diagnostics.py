"""Each invalid spec gives exactly one error, with a location and a suggested fix."""

import pytest

from gradsmith.cli import main
from tests.support.specs import (
    CUBE,
    SQUARE,
    collect_diagnostics,
    format_gradient_spec,
    format_op_spec,
    write_file,
)

HELPER_TEMPLATE = "- helper: {}\n  args: (Tensor x)\n  composite: out = {}(x)\n"
BACKWARD_OP_PREFIX = "  backward: f_grad\n- backward_op: f_grad\n"

#: The spec, the text at the error's location, and substrings of the message and the fix.
INVALID_SPECS = [
    (format_op_spec("y = x\nout = y * wieght", "(Tensor x, Tensor weight)"), "wieght", "not defined", "`weight`"),
    (format_op_spec("out = sigmod(x)"), "sigmod", "unknown function", "`sigmoid`"),
    (format_op_spec("out = 1 + exp(x, x)"), "exp(x, x)", "does not take (Tensor, Tensor)", "exp(Tensor x)"),
    (format_op_spec("out = cumsum(x, dim=0.5)"), "cumsum", "`dim` must be int", "call it as"),
    (format_op_spec("out = cumsum(x, axis=0)"), "cumsum", "it has no `axis`", "dim"),
    (format_op_spec("out = x * w", "(Tensor x, Tensor? w)"), "x * w", "Tensor?", "is not None"),
    (format_op_spec("y = x\nout = (y +"), "(y +", "cannot read the formula", "Python"),
    (format_op_spec("out = x if x > 0 else -x"), "x > 0", "values of a tensor", "where("),
    (format_op_spec("import os\nout = x"), "import os", "not part of the formula", "remove it"),
    (format_op_spec("out = x * len(t'{x}')"), "t'{x}'", "not part of the formula", "assignments"),
    (format_op_spec("out = x * len(f'{x!r:>{x}}')"), "len(", "does not take (str)", "operands"),
    (format_op_spec("type T[U = int] = U\nout = x"), "type T", "not part of the formula", "assignments"),
    (format_op_spec("try:\n  out = x\nexcept* A, B:\n  out = x"), "try", "not part of the formula", "assignments"),
    (format_op_spec("out = unsupported(t'no')"), "unsupported", "takes one string", "quotes"),
    (format_op_spec("out = x", "(Tensor x, str s = t'a')"), "t'a'", "not a value", "constant"),
    (format_op_spec("out = max(x, 0).value"), "max(x", "no result `value`", "`values`"),
    (format_op_spec("out = x.shape"), "out =", "must be Tensor, got int[]", "that type"),
    (format_op_spec("result = x"), "result", "never assigns `out`", "out = "),
    (format_op_spec("x[0] = 1\nout = x"), "x[0]", "in place", "clone"),
    (format_op_spec("name = 'né'; out = nope"), "nope", "not defined", "x"),
    ("- op: f\n  args: (Tensor x)\n  composite: out = x +\n     x * nope\n", "nope", "not defined", "x"),
    ("- op: f\n  args: (Tensor x)\n  composite: >\n    out = x +\n    nope\n", "nope", "not defined", "x"),
    ("- op: f\n  args: (Tensor x)\n  composite: 'out = nope'\n", "nope", "not defined", "x"),
    (format_gradient_spec("x_grad = grad * x"), "grad * x", "`grad` is not defined", "out_grad"),
    (format_gradient_spec("y_grad = out_grad"), "y_grad", "not the gradient of", "`x_grad`"),
    (format_gradient_spec("x_grad = 2 * x"), "x_grad", "does not use the output gradient", "out_grad *"),
    (format_gradient_spec("x_grad = exp(out_grad)"), "x_grad", "not linear", "surrogate"),
    (format_gradient_spec("neg(out_grad)"), "neg", "omits `x_grad`", "x_grad = "),
    (format_gradient_spec("mul(out_grad, 2 * x)"), "2 * x", "hand-written rule", "x_grad = "),
    (format_gradient_spec("by_hand(x, axis, x_grad)"), "axis", "not declared", "`args`"),
    (format_gradient_spec("delete(x, x_grad)"), "delete", "cannot name a rule", "keyword"),
    (format_gradient_spec("x_grad = out_grad * x", extra="  no_need_buffer: x\n"), "x\n", "reads the values", "take it out"),
    (format_gradient_spec("x_grad = out_grad", extra="  optional: why\n"), "why", "does not have", "`x`"),
    (format_op_spec("out = x", extra=BACKWARD_OP_PREFIX + "  kernel: {func: f_grad}\n"), "kernel", "cannot call", "namespace.op"),
    (format_op_spec("out = x", extra=BACKWARD_OP_PREFIX + "  forward: f(int x) -> Tensor\n  invoke: neg(out_grad)\n"), "x) ->", "has `Tensor x` at that position", "f(Tensor x)"),
    (format_op_spec("out = x", extra="  backward: f_grad\n"), "f_grad", "no backward op", "backward_op: f_grad"),
    (CUBE.replace("backward: cube_grad", "backward: cube_grd"), "cube_grd", "no backward op", "`cube_grad`"),
    (CUBE.replace("  backward: cube_grad\n", ""), "cube_grad", "no op names", "backward: cube_grad"),
    (SQUARE + SQUARE.replace("square", "square # again"), "square # again", "already defined", "rename"),
    (SQUARE + "  args: (Tensor y)\n", "args: (Tensor y)", "already defined on line 2", "keep one"),
    (SQUARE.replace("composite", "compsite"), "compsite", "unknown key", "`composite`"),
    (SQUARE + "  surrogate: true\n", "surrogate", "unknown key", "backward_op"),
    (SQUARE + "  traits: pointwize\n", "pointwize", "not allowed", "`pointwise`"),
    (SQUARE + "  optional: [x, y]\n", "y]", "does not have", "`x`"),
    (SQUARE.replace("Tensor", "tensor"), "tensor", "unknown type", "`Tensor`"),
    (format_op_spec("out = x", "(Tensor x, int n = 1.5)"), "1.5", "not a value of type int", "constant"),
    (format_op_spec("out = x", "(Tensor x, int[] n = [None])"), "[None]", "not a value", "constant"),
    (format_op_spec("out = x", "(Tensor x, float lambda)"), "lambda", "reserved", "`lambda_`"),
    (format_op_spec("out = x", "(Tensor x, Tensor x_grad)"), "x_grad", "also the name", "rename"),
    (format_op_spec("out = x", name="class"), "class", "cannot name an op", "another name"),
    (format_op_spec("out = x", name="backend"), "backend", "cannot name an op", "another name"),
    (format_op_spec("out = x", name="my-op"), "my-op", "not a name", "ASCII"),
    ("- op: p\n  args: (Tensor x)\n  kernel: {func: p}\n" + format_op_spec("out = p(x)"), "p(x)", "cannot call the kernel", "namespace.op"),
    ("- op: f\n  args: (Tensor x)\n  kernel:\n    func: my.f\n    backward: g\n", "backward", "under `kernel`", "align"),
    ("- op: f\n\targs: (Tensor x)\n", "\targs", "not valid YAML", "spaces"),
    ("- format: 2\n", "2", "format 1 only", "upgrade"),
    ("- args: (Tensor x)\n", "args", "has no name", "- op:"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("spec", "located_text", "message", "fix"),
    INVALID_SPECS,
    ids=[case[2] for case in INVALID_SPECS],
)
def test_invalid_spec_gives_one_located_error(
    tmp_path, spec, located_text, message, fix
):
    (diagnostic,) = collect_diagnostics(tmp_path, spec)
    line = spec.splitlines(keepends=True)[diagnostic.location.line - 1]
    assert line[diagnostic.location.column - 1 :].startswith(located_text)
    assert diagnostic.severity == "error"
    assert message in diagnostic.message
    assert fix in diagnostic.fix


def test_recursion_error_lists_the_call_cycle(tmp_path):
    diagnostics = collect_diagnostics(
        tmp_path, HELPER_TEMPLATE.format("a", "b") + HELPER_TEMPLATE.format("b", "a")
    )
    assert "a -> b -> a" in diagnostics[1].message
    assert diagnostics[1].location.line == 6


@pytest.mark.parametrize(
    "formula",
    ["xs_grad = [out_grad * t for t in xs]", "x_grad = zeros_like(x)", "x_grad = None"],
)
def test_linear_gradients_are_accepted(tmp_path, formula):
    assert not collect_diagnostics(
        tmp_path, format_gradient_spec(formula, "(Tensor x, Tensor[] xs)")
    )


@pytest.mark.parametrize("command", [["check"], ["generate", "-o", "pkg"]])
def test_one_run_prints_every_error(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path, format_op_spec("a = one\nb = two\nout = a * b"), "a.yaml")
    write_file(
        tmp_path,
        SQUARE + "  color: red\n" + format_op_spec("out = three(x)", name="g"),
        "b.yaml",
    )
    write_file(tmp_path, "- [", "c.yaml")
    assert main([*command, "a.yaml", "b.yaml", "c.yaml"]) == 1
    lines = capsys.readouterr().err.splitlines()
    assert lines[:3] == [
        "a.yaml:4:9: error: in `f`: `one` is not defined",
        "        a = one",
        "            ^",
    ]
    locations = [line.split(": ")[0] for line in lines if not line.startswith(" ")]
    assert locations[:4] == ["a.yaml:4:9", "a.yaml:5:9", "b.yaml:4:3", "b.yaml:8:11"]
    assert [location[:6] for location in locations[4:]] == ["c.yaml"]


def test_warning_keeps_exit_status_zero(tmp_path, capsys):
    assert (
        main(["check", str(write_file(tmp_path, SQUARE + "  interfaces: Foo\n"))]) == 0
    )
    captured = capsys.readouterr()
    assert ":4:3: warning: in `square`: `interfaces` has no effect" in captured.err
    assert captured.out == "entries: 1, errors: 0, warnings: 1\n"


def test_missing_file_is_reported_without_traceback(tmp_path, capsys):
    assert main(["check", str(tmp_path / "absent.yaml")]) == 1
    assert "no such file or directory" in capsys.readouterr().err


@pytest.mark.parametrize(
    "code",
    ["open({!r}, 'w')", "__import__('os').mkdir({!r})", "(lambda: open({!r}, 'w'))()"],
)
def test_code_in_a_spec_is_never_executed(tmp_path, code):
    code = code.format(str(tmp_path / "created"))
    assert collect_diagnostics(tmp_path, format_op_spec(f"out = {code}"))
    assert collect_diagnostics(
        tmp_path, format_op_spec("out = x", f"(Tensor x, int n = {code!r})")
    )
    tagged = f"- !!python/object/apply:os.mkdir [{str(tmp_path / 'created')!r}]"
    assert collect_diagnostics(tmp_path, tagged)
    assert not (tmp_path / "created").exists()
