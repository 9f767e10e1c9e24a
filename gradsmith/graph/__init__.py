"""Builds explicit forward and backward graphs from the generated grad makers.

The layers, lowest first: `ir` (nodes and values), `shapes` (layout inference),
`tracing` (the dispatch mode), `autodiff` (the reverse pass), `passes` (simplification
and partitioning), `python_state` (guards and side effects), `capture` (one traced call
of a model), `fx` (the GraphModules) and `runtime` (what `module()` runs).
"""

from gradsmith.graph import requirements  # noqa: F401  # isort: skip
from gradsmith.graph.api import build_backward as build_backward
from gradsmith.graph.ir.signature import Kind as Kind
from gradsmith.graph.ir.signature import NodeInfo as NodeInfo
from gradsmith.graph.ir.signature import Signature as Signature
from gradsmith.graph.ir.signature import Slot as Slot
from gradsmith.graph.memory_report import MemoryReport as MemoryReport
from gradsmith.graph.passes.decomposition import EXTRA_PRIMITIVES as EXTRA_PRIMITIVES
from gradsmith.graph.passes.decomposition import is_primitive as is_primitive
from gradsmith.graph.runtime.inductor import (
    compile_with_inductor as compile_with_inductor,
)
from gradsmith.graph.training_graphs import TrainingGraphs as TrainingGraphs
