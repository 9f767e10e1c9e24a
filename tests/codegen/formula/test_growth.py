"""Generated code, and the work that it does, grow linearly with a formula and its lists."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.support.packages import make_package
from gradsmith.codegen.formula.ir.node import walk
from gradsmith.codegen.formula.lowering.lower_op import lower_op
from tests.support.compare import make_sample
from tests.support.spec_templates import read_catalog
from tests.support.specs import format_op_spec

TERM = "(x * {index}.5).sin(), "
#: Maps a name to a formula, and to the text that is repeated at its `$`.
FORMULAS = {
    "cat": ("return torch.cat([$])", TERM),
    "stack": ("return torch.stack([$])", TERM),
    "sum": ("return sum([$])", TERM),
    "nested where": ("$return x", "x = torch.where(x > 0, x.sin(), 0.5)\n"),
    "shared where": (
        "y = x\n$return y",
        "y = torch.where(x > 0, y.sin(), 0.5) + torch.where(x > 1, y.cos(), 0.5)\n",
    ),
    "where of each step": (
        "y = z = x\n$return z",
        "y = y.tanh()\nz = z + torch.where(x > {index}, y, 0)\n",
    ),
}


class ElementCounter(TorchDispatchMode):
    """Counts the elements that ops write."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = filter(torch.is_tensor, tree_leaves(result))
        self.count += 0 if op.is_view else sum(map(torch.numel, tensors))
        return result


def count_nodes(name, length):
    formula, repeated = FORMULAS[name]
    text = "".join(repeated.format(index=index) for index in range(length))
    catalog = read_catalog(format_op_spec(formula.replace("$", text)))
    rule = lower_op(catalog.ops["f"], catalog).rule
    results = (*rule.composite.results, *rule.tangents.results)
    return len(walk(result.node for result in results))


@pytest.mark.parametrize("name", FORMULAS)
def test_derivatives_grow_linearly_with_the_formula(name):
    assert count_nodes(name, 60) < 3.5 * count_nodes(name, 20)


def test_forward_mode_grows_linearly_with_a_list(tmp_path):
    specs = "".join(
        format_op_spec(f"return torch.{name}(xs).sin()", "(Tensor[] xs)", f"{name}_sin")
        for name in ("cat", "stack")
    )
    package = make_package(tmp_path, "joining_ops", specs)
    for op, join in ((package.cat_sin, torch.cat), (package.stack_sin, torch.stack)):
        counts = []
        for length in (3, 30):
            xs = [make_sample(4, phase=index).detach() for index in range(length)]
            with ElementCounter() as counter:
                _, tangent = torch.func.jvp(op, (xs,), (xs,))
            assert_close(tangent, join(xs).cos() * join(xs))
            counts.append(counter.count)
        assert counts[1] <= 10 * counts[0]
