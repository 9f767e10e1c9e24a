"""The snippets and tables of docs/ agree with the code.

test_installation.py runs README.md and add-an-op.md, from an installed gradsmith.
"""

import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsmith
from benchmarks.support.packages import import_package, make_package, write_package
from gradsmith.graph import EXTRA_PRIMITIVES
from gradsmith.graph.backend import backend

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def read_page(name):
    return (DOCS_DIRECTORY / f"{name}.md").read_text(encoding="utf-8")


def find_snippets(page_name, language):
    return re.findall(rf"```{language}\n(.*?)```", read_page(page_name), re.DOTALL)


def run_snippets(page_name, replacements=(), **variables):
    """Run the Python code of a page after the text `replacements`. Return its variables."""
    code = "\n".join(find_snippets(page_name, "python"))
    for old, new in dict(replacements).items():
        code = code.replace(old, new)
    exec(code, variables)
    return variables


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_page_with_python_has_a_test():
    names = [path.stem for path in DOCS_DIRECTORY.glob("*.md")]
    untested_names = [
        name
        for name in names
        if find_snippets(name, "python") and f"test_{name}_page" not in globals()
    ]
    assert untested_names == ["add-an-op"]


def test_graphs_page():
    # By name, the backend needs the package's metadata to be current.
    names = run_snippets("graphs", {'"gradsmith"': "backend"}, backend=backend)
    assert names["by_name"].keys() == dict(names["model"].named_parameters()).keys()
    assert "gelu_backward" in names["lowered"].backward.code


def test_graphs_page_lists_every_primitive_outside_core_aten():
    names, page = sum(map(list, EXTRA_PRIMITIVES.values()), []), read_page("graphs")
    assert [name for name in names if f"`{name}`" not in page] == []


def test_export_page():
    assert run_snippets("export")["module"].linear.weight.grad is not None


def test_training_page():
    names = run_snippets("training")
    assert names["graphs"].memory_report().peak_bytes < names["report"].peak_bytes


def test_ops_page():
    decay, update = torch.rand(2, 2, 5, 3)
    u, delta = torch.randn(2, 2, 3, 5)
    B, C = torch.randn(2, 2, 4, 5)
    names = run_snippets(
        "ops",
        F=F,
        decay=decay,
        update=update,
        initial_state=None,
        u=u,
        delta=delta,
        A=-torch.rand(3, 4),
        B=B,
        C=C,
        D=torch.randn(3),
    )
    torch.testing.assert_close(names["states"][:, 0], update[:, 0])
    assert names["y"].shape == u.shape


def test_extract_page():
    model, args = run_snippets("extract")["encoder"]()
    assert gradsmith.build_backward(model, args, strict=True).fallbacks == []


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_viewing_page(tmp_path):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))

        def forward(self, x):
            return self.layers(x)

    model, x = Stack(), torch.randn(3, 2)
    program = torch.export.export(model, (x,))
    run_snippets(
        "viewing",
        # The server would run until Ctrl+C. tests/view/renderers covers it.
        {"gradsmith.visualize(graphs) ": "gradsmith.visualize(graphs, 'model.json')"},
        gradsmith=gradsmith,
        model=model,
        x=x,
        module_after_my_pass=program.graph_module,
        exported_program=program,
    )
    file_names = {path.name for path in tmp_path.iterdir()}
    assert file_names == {"model.json", "model.svg", "layer.png", "pass.txt"}


def test_verify_page(tmp_path):
    (hints,) = find_snippets("verify", "yaml")
    specs = (
        "- op: loss\n  args: (Tensor logits, Tensor target, str reduction = 'mean')\n"
        "  non_differentiable: target\n  composite: |\n"
        "    losses = cross_entropy(logits, target)\n"
        "    out = losses.mean() if reduction == 'mean' else losses.sum()\n"
    )
    make_package(tmp_path, "manual_verify_ops", specs + re.sub("(?m)^", "  ", hints))
    names = run_snippets("verify", {'"my_ops"': '"manual_verify_ops", samples=2'})
    assert names["test_op"]("loss") is None  # It raises if the op fails or is skipped.


def test_paddle_page(tmp_path):
    (backward_entry,) = find_snippets("paddle", "yaml")
    specs = (
        "- op: concat\n  args: (Tensor[] x, Scalar axis = 0)\n  output: Tensor(out)\n"
        f"  kernel: {{func: concat}}\n  backward: concat_grad\n\n{backward_entry}"
        "  args: (Tensor[] x, Tensor out_grad, Scalar axis)\n  output: Tensor[](x_grad)\n"
    )
    import_package(write_package(tmp_path, "manual_paddle_ops", specs))
    a, b, out_grad = torch.randn(1, 2), torch.randn(3, 2), torch.randn(4, 2)
    names = run_snippets(
        "paddle",
        {"paddle_ops": "manual_paddle_ops"},
        a=a,
        b=b,
        out=torch.cat([a, b]),
        out_grad=out_grad,
    )
    torch.testing.assert_close(names["x_grad"], [out_grad[:1], None])


@pytest.mark.parametrize("page_name", ["architecture", "kernels", "ops", "specs"])
def test_specs_of_page_generate(tmp_path, page_name):
    specs = "\n".join(find_snippets(page_name, "yaml"))
    package = make_package(tmp_path, f"manual_{page_name}_specs", specs)
    names = re.findall(r"^- op: (\w+)", specs, re.MULTILINE)
    assert names and all(callable(getattr(package, name)) for name in names)
