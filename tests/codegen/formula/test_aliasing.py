"""An in-place change that Python would show through another value is an error."""

import pytest
import torch

from gradsmith.codegen.formula.frontend.loops import views
from tests.support.spec_templates import check_template

PROLOGUE = "z = x + 1\n"


@pytest.mark.parametrize(
    "formula",
    [
        "z[0], z[1] = z[1], z[0]\nreturn z",
        "return z + z.mul_(2)",
        "g = lambda t: t.mul_(2)\nreturn g(z) + z",
        "g = lambda t: t[0]\nu = g(z)\nu.mul_(2)\nreturn z",
        "g = lambda: z * 2\nu = z[0]\nu.mul_(2)\nreturn g()",
        "u = y + 1\n(z if flag else u).mul_(2)\nreturn z + u",
        "u = +z\nu.mul_(2)\nreturn z",
        "u = F.dropout(z, 0.5, flag)\nu.mul_(2)\nreturn z",
        "u = torch.einsum('ij->ji', z)\nu[0] = 0\nreturn z",
        "u = torch.linalg.diagonal(z)\nu.mul_(2)\nreturn z",
        "u = torch.transpose(input=z, dim0=0, dim1=1)\nu.mul_(2)\nreturn z",
        "a, b = torch.broadcast_tensors(y * 2, z)\nb.mul_(2)\nreturn z",
        "z.mul_(2)[0].add_(1)\nreturn z",
        "def g(t):\n  return t[0]\ng(z).mul_(2)\nreturn z",
        "def g(*ts):\n  u = ts[0]\n  u.mul_(2)\ng(z)\nreturn z",
        "def g(t=z):\n  t.mul_(2)\ng()\nreturn z",
        "def g(t):\n  return t.mul_(2)\nus = list(map(g, [z]))\nreturn z + us[0]",
        "a, b = [z], [y * 2]\nc = a + b\nz.mul_(2)\nreturn c[0]",
        "d = dict(a=z)\nu = d.get('a')\nu.mul_(2)\nreturn z",
        "def g(t):\n  u = t * 2\n  return u, u\na, b = g(z)\na.add_(1)\nreturn b",
    ],
)
def test_change_of_an_alias_is_rejected(formula):
    (diagnostic,) = check_template("formula", PROLOGUE + formula)
    assert "in place would also change" in diagnostic


@pytest.mark.parametrize(
    ("formula", "expected_message"),
    [
        ("z = z.expand(3, 4)\nz[0] = 1", "an expanded tensor"),
        ("for i, row in enumerate(z[:-1]):\n  z[i + 1] += row", "iterates over it"),
        ("zs = [x]\nfor t in zs:\n  zs.append(t)", "iterates over it"),
        ("z[torch.randperm(3)] *= 2", "cannot draw random numbers"),
        ("gs = [lambda t: t * k for k in (1, 2)]", "the last loop value"),
    ],
)
def test_order_dependent_statement_is_rejected(formula, expected_message):
    (diagnostic,) = check_template("formula", f"{PROLOGUE}{formula}\nreturn z")
    assert expected_message in diagnostic


@pytest.mark.parametrize(
    "formula",
    [
        "for i, row in enumerate(z):\n  z[i] = row * 2\nreturn z",
        "u = torch.einsum('ij->i', x)\nu += 1\nreturn u",
        "u = F.dropout(x, 0.5)\nu += y\nreturn u",
        "def g(t):\n  return t * 2, t * 3\na, b = g(z)\na.add_(b)\nreturn a * b",
        "return z.mul_(2).add_(y) + (x * 2).exp_()",
        "gs = [lambda t, k=k: t * k for k in (1, 2)]\nreturn gs[0](z)",
    ],
)
def test_change_without_an_observer_is_accepted(formula):
    assert not check_template("formula", PROLOGUE + formula)


def test_view_functions_include_those_of_aten_schemas():
    def is_view(name):
        packet = getattr(torch.ops.aten, name, None)
        overloads = packet.overloads() if hasattr(packet, "overloads") else ()
        return any(getattr(packet, overload).is_view for overload in overloads)

    methods = (name for name in dir(torch.Tensor) if not name.startswith("_"))
    known_names = {*views.VIEW_FUNCTIONS, *views.VIEW_ATTRIBUTES}
    unknown_names = set(filter(is_view, methods)) - known_names
    # Formulas cannot call these.
    assert {name for name in unknown_names if not name.endswith("_indices")} <= {
        *("coalesce", "pin_memory", "slice_inverse")
    }
