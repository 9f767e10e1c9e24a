"""Spec templates with one placeholder, and helpers that compile them in memory."""

import functools
import json

from gradsmith.codegen.driver.check import get_valid_ops
from gradsmith.codegen.driver.fragments import render_fragment
from gradsmith.codegen.driver.target import Fragment
from gradsmith.codegen.formula.lowering.lower_op import lower_op
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine, Source

ARGS = (
    "(Tensor x, Tensor y, Tensor? w, Tensor[] xs, int n, float eps, Scalar s,"
    " int[] dims, bool flag, str mode, ScalarType? kind)"
)
_OP = f"- op: f\n  args: {ARGS}\n"
_WITH_RULE = f"{_OP}  composite: out = x * y\n  backward: g\n- backward_op: g\n"

#: Maps each name to a spec with `$` as its placeholder, followed by valid
#: substitutions.
TEMPLATES = {
    "args": (
        "- op: f\n  args: $\n  composite: out = x\n",
        ARGS,
        "(Tensor x, float a = 1.0f/3, int64_t[] b = {1, (2 << 12) - 1}, *, str c = 'a')",
        '(Tensor x, DataType d = DataType::FLOAT32, Place p = CPUPlace(), Scalar e="1")',
    ),
    "output": (
        f"{_OP}  output: $\n  composite: out, parts = x, xs\n",
        "Tensor(out), Tensor[](parts){xs.size()}",
    ),
    "forward": (
        f"{_WITH_RULE}  forward: $\n  composite: x_grad = out_grad\n",
        f"f{ARGS} -> Tensor(out)",
    ),
    "formula": (
        f"{_OP}  composite: $\n",
        "out = x * y + eps",
        "a = x if w is None else x * w\nout = where(a > 0, a, exp(y) * s)",
        "out = cat([t * x for t in xs], n)[..., 1:]",
        "if flag and mode == 'a':\n  out = sum(x, dims)\nelse:\n  out = y / len(dims)",
        "a, b = split(x, n)\nout = reshape(a, [n // 2, *b.shape[1:]])",
        "assert n > 0, f'got {n}'\nif w is None:\n  raise ValueError(mode)\nreturn x * w",
        "def g(a, b=eps):\n  if flag:\n    return a\n  return a * b\nreturn g(x) + g(y, b=n)",
        "*a, b = x.shape\nwith torch.no_grad():\n  c: int = y * b\nout = x.view(*a, b) * c",
        "h = 0.0\nout = torch.empty_like(x)\nfor t in range(x.shape[1]):\n  h = h * eps + x[:, t].sigmoid()\n  out[:, t] = h",
        "hs = [x]\nfor i, t in enumerate(xs):\n  if i == n:\n    break\n  hs.append(hs[-1] * t)\nreturn torch.stack(hs)",
        "z = x.clone()\nz[y > 0] = eps\nz[1:, slice(n)] += y[0]\nz.mul_(y).clamp_(min=0)\nreturn z.softmax(dim=-1)",
        "g = lambda t, k=n: F.gelu(t) * (k or 1)\nfor a, b in zip(x, y):\n  with torch.no_grad():\n    m = a.amax()\n  x = g(x - m) * b\nreturn x",
    ),
    "gradient": (
        f"{_WITH_RULE}  composite: $\n",
        "x_grad = out_grad * y\ny_grad = out_grad * x",
        "xs_grad = [out_grad * t for t in xs]\nif needs(w):\n  w_grad = out_grad * w",
        "if n < 0:\n  unsupported('no')\nx_grad = cast(out_grad, out.dtype) * eps",
        "by_hand(x, xs, w, out_grad, s, dims, x_grad, xs_grad)",
    ),
    "file": ("$",),
}


@functools.cache
def _load_library():
    return Catalog([], "fuzzed", DiagnosticEngine()).parent


def read_catalog(spec):
    """Return the catalog of `spec`. All catalogs share one parsed library."""
    catalog = Catalog(
        [Source("fuzzed.yaml", "fuzzed.yaml", spec)], "fuzzed", DiagnosticEngine()
    )
    catalog.parent = _load_library()
    return catalog


def render_fragments(spec):
    """Return the unformatted fragment of each valid op, and the diagnostics as text."""
    catalog = read_catalog(spec)
    fragments = []
    for op in get_valid_ops(catalog):
        with catalog.diagnostics.collect_errors(op.name):
            lowered = lower_op(op, catalog)
            if not op.is_helper:
                fragments.append(Fragment("", {}))
                render_fragment(fragments[-1], lowered, catalog, "F")
            continue
        assert catalog.diagnostics.errors, "an op was dropped without an error"
    return fragments, [str(diagnostic) for diagnostic in catalog.diagnostics.get_all()]


def check_template(template_name, text):
    """Compile a template with `text` substituted, and return the diagnostics.

    The Python code of every accepted op must compile.
    """
    quoted = text if template_name == "file" else json.dumps(text, ensure_ascii=False)
    fragments, diagnostics = render_fragments(
        TEMPLATES[template_name][0].replace("$", quoted)
    )
    for template, code in (
        item for fragment in fragments for item in fragment.code.items()
    ):
        code.encode()
        if template.endswith(".py"):
            compile(code, template, "exec")
    return diagnostics
