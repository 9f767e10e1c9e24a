"""Eager PyTorch gives the same results on the shards that a derived rule allows."""

import itertools
import random

import pytest
import torch

from gradsmith.codegen.driver.check import get_valid_ops
from gradsmith.codegen.formula.lowering.lower_op import lower_op
from gradsmith.codegen.formula.lowering.sharding import derive_sharding
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.source_files import read_sources
from gradsmith.eager import ShardingRule
from tests.native import formulas
from tests.support.specs import write_file

SHAPES = [(3, 3, 3), (3, 3, 3), (3, 1, 3), (3, 3), (1, 3), (3,), (3, 3, 3, 3)]


def derive_rules(directory, texts):
    specs = "".join(
        formulas.format_spec(f"op{index}", text) for index, text in enumerate(texts)
    )
    sources = read_sources([write_file(directory, specs)])
    catalog = Catalog(sources, "example_ops", DiagnosticEngine())
    shardings = (
        derive_sharding(lower_op(op, catalog)) for op in get_valid_ops(catalog)
    )
    return [ShardingRule(*sharding or ()) for sharding in shardings]


def run_on_shards(formula, inputs, batch_dim):
    """Run on two uneven shards, and concatenate the outputs."""
    shard_outputs = []
    for start, length in (0, batch_dim.size - 1), (batch_dim.size - 1, 1):
        shards = [
            tensor if dim is None else tensor.narrow(dim, start, length)
            for tensor, dim in zip(
                inputs, map(batch_dim.input_dims.get, "abc"), strict=True
            )
        ]
        shard_outputs.append(formulas.run_eager(formula, *shards))
    return tuple(
        torch.cat(shards, dim)
        for *shards, dim in zip(*shard_outputs, batch_dim.output_dims, strict=True)
    )


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_drawn_formulas_are_elementwise_along_their_batch_dims(tmp_path):
    generator, comparison_count = random.Random(0), 0
    torch.manual_seed(0)
    texts = [formulas.draw_formula(generator) for _ in range(60)]
    cases = zip(texts, derive_rules(tmp_path, texts), strict=True)
    for (formula, rule), _ in itertools.product(cases, range(12)):
        shapes = dict(zip("abc", generator.choices(SHAPES, k=3), strict=True))
        inputs = [torch.randn(shape).double() for shape in shapes.values()]
        try:
            expected = formulas.run_eager(formula, *inputs)
        except (RuntimeError, IndexError):
            continue
        for batch_dim in rule.find_batch_dims(shapes):
            actual = run_on_shards(formula, inputs, batch_dim)
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=formula)
            comparison_count += 1
    assert comparison_count > 100


def test_core_ranks(tmp_path):
    expected = {
        "out = tanh(a) * b": ([0, 0, 0], [0]),
        "out = logsumexp(a, -1) * b": ([1, 0, 0], [0]),
        "out = torch.softmax(a, dim=-2) + b": ([2, 2, 0], [2]),
        "out = a[..., None] * b[..., None, :]": ([1, 1, 0], [2]),
        "out = F.normalize(a, dim=-1) * torch.ones_like(b)": ([1, 1, 0], [1]),
        "out = a.sum(-1, keepdim=True).squeeze(-1)": ([1, 0, 0], [0]),
        "out = a * a.sum(-1)": ([], []),
        "out = a.squeeze(-1)": ([], []),
        "out = a / a.numel()": ([], []),
        "out = a * a.shape[0]": ([], []),
        "out = a @ b": ([], []),
    }
    actual = [
        (list(rule.input_core_ranks.values()), list(rule.output_core_ranks))
        for rule in derive_rules(tmp_path, expected)
    ]
    assert dict(zip(expected, actual, strict=True)) == expected
