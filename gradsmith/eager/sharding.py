"""Defers the DTensor support of each op until a program can pass it DTensors.

Importing torch.distributed.tensor is slow, and a program may do so before or after it
imports a package. Each call of an op on DTensors reaches its Autograd kernel or, in
inference mode, its fake kernel before the strategies are looked up, so both register them.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith.eager import utils
from gradsmith.eager.grad_node import GradNode
from gradsmith.eager.overload import Overload
from gradsmith.eager.sharding_rule import ShardingRule

_shardings_by_operator: dict[str, "LazySharding"] = {}


class LazySharding:
    """The DTensor support of `overload`. With a `rule` of None, it has none."""

    def __init__(
        self, overload: Overload, rule: ShardingRule | None, node: type[GradNode] | None
    ) -> None:
        self._overload, self._rule, self._node = overload, rule, node
        self._sharded_operator: Any = None
        _shardings_by_operator[overload.schema.name] = self

    def register_if_distributed(self) -> None:
        if (
            self._sharded_operator is None
            and self._rule is not None
            and "torch.distributed.tensor" in sys.modules
            and torch.distributed.is_initialized()
        ):
            from gradsmith.eager.dtensor import ShardedOperator

            self._sharded_operator = ShardedOperator(
                self._overload, self._rule, self._node
            )

    def try_run_on_shards(self, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """Return the op's results, or None to leave the call to the dispatcher."""
        self.register_if_distributed()
        if self._sharded_operator is None:
            return None
        results: Sequence[Any] | None = self._sharded_operator.try_run_on_shards(
            arguments
        )
        return results


def define_native_entry_point(library: torch.library.Library) -> None:
    """Define the operator through which C++ Autograd kernels call `try_run_on_shards`."""
    library.define("run_on_shards(str op, Any[] arguments) -> Tensor[][]")
    library.impl("run_on_shards", _run_on_shards, "CPU")


def _run_on_shards(op: str, arguments: list[Any]) -> list[list[Tensor]]:
    results = _shardings_by_operator[op].try_run_on_shards(arguments) or ()
    return [utils.collect_tensors([result]) for result in results]
