"""Records `linalg.lstsq`, whose result shapes depend on the rank of the matrix.

The SVD drivers return residuals only for a matrix of full rank. The graph assumes full
rank, and asserts it at run time.
"""

from typing import Any

from gradsmith.graph.ir.operators import Operator, aten
from gradsmith.graph.shapes.fake_kernels import SVD_DRIVERS
from gradsmith.graph.tracing.context import TraceContext


def record_lstsq(tracer: TraceContext, op: Operator, args: Any, kwargs: Any) -> Any:
    matrix, _, _, driver = op.bind(args, kwargs)
    results = tracer.record_and_wrap(op, args, kwargs)
    row_count, column_count = matrix.shape[-2:]
    if (driver or "").lower() in SVD_DRIVERS and row_count > column_count:
        tape = tracer.tape
        is_full_rank = tape.call(
            aten.eq.Scalar, tracer.read_value(results[2]), column_count
        )
        message = (
            f"In a graph, lstsq with driver={driver!r} needs matrices of full rank."
        )
        tape.call(
            aten._assert_async.msg, tape.call(aten.all.default, is_full_rank), message
        )
    return results
