"""Runs a generated op on DTensors. It is imported only after a program has used them.

A call that needs no gradient uses the strategies that `register_sharding` was given.
Other calls run the op, and so its grad node, on the local shards: a node that received
DTensors could use neither its fused kernel nor a formula that creates tensors.
"""

from collections.abc import Iterator, Sequence
from typing import Any, override

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from gradsmith import internals
from gradsmith.eager import utils
from gradsmith.eager.grad_node import GradNode
from gradsmith.eager.overload import Overload
from gradsmith.eager.sharding_rule import BatchDim, ShardingRule
from gradsmith.errors import UnsupportedError


class ShardedOperator:
    """Registers the sharding strategies of `overload` when it is constructed."""

    def __init__(
        self, overload: Overload, rule: ShardingRule, node: type[GradNode] | None
    ) -> None:
        self._overload, self._rule = overload, rule
        self._input_names = [argument.name for argument in overload.schema.arguments]
        self._output_names = node.maker.outputs if node else ()
        self._residual_names = {
            name for names in (node.reads.values() if node else ()) for name in names
        }
        self._has_list_output = any(
            isinstance(result.type, torch.ListType)
            for result in overload.schema.returns
        )
        register_sharding(overload.target)(self._list_strategies)
        internals.dtensor.key_cache_on_all_arguments(overload.target, overload.keywords)

    def _list_strategies(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        """Return the valid (output placements, input placements) on one mesh dimension."""
        arguments = self._overload.normalize_arguments(args, kwargs)
        specs = list(self._find_distributed_inputs(arguments))
        output_count = len(self._overload.schema.returns)
        strategies: list[tuple[Any, Any]] = [
            ([Replicate()] * output_count, [Replicate()] * len(specs))
        ]
        batch_dims = self._find_batch_dims(specs)
        # `register_sharding` needs dimensions that count from the start.
        ranks = self._compute_output_ranks(arguments) if batch_dims else []
        for batch_dim in batch_dims:
            output_placements = [
                Shard(rank + dim)
                for rank, dim in zip(ranks, batch_dim.output_dims, strict=True)
            ]
            input_placements = [_get_placement(name, batch_dim) for name, _ in specs]
            strategies.append((output_placements, input_placements))
        return strategies

    def _compute_output_ranks(self, arguments: Sequence[Any]) -> list[int]:
        meta_arguments = [
            (
                torch.empty(value.shape, dtype=value.tensor_meta.dtype, device="meta")
                if hasattr(value, "placements")
                else value
            )
            for value in arguments
        ]
        results = self._overload.unpack_results(self._overload.call(meta_arguments))
        return [result.ndim for result in results]

    def _find_distributed_inputs(
        self, arguments: Sequence[Any]
    ) -> Iterator[tuple[str, Any]]:
        """Yield each DTensor, or the spec that replaces it, with its parameter's name."""
        for name, value in zip(self._input_names, arguments, strict=True):
            for element in value if isinstance(value, (list, tuple)) else [value]:
                if hasattr(element, "placements"):
                    yield name, element

    def _find_batch_dims(self, inputs: Sequence[tuple[str, Any]]) -> list[BatchDim]:
        shapes = {name: tensor.shape for name, tensor in inputs}
        return list(self._rule.find_batch_dims(shapes))

    def try_run_on_shards(self, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """Return the op's results, or None to leave the call to the dispatcher."""
        tensors = utils.collect_tensors(arguments)
        dtensors = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
        needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        # `register_sharding` cannot describe a list of outputs.
        if not dtensors or not (needs_grad or self._has_list_output):
            return None
        mesh = dtensors[0].device_mesh
        # DTensor reports calls that mix meshes, or that mix in plain tensors.
        if mesh.get_coordinate() is None or any(
            t.device_mesh != mesh if isinstance(t, DTensor) else t.ndim for t in tensors
        ):
            return None

        def replicate_scalar(tensor: Tensor) -> Tensor:
            if isinstance(tensor, DTensor):
                return tensor
            return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)

        arguments = utils.map_tensors(replicate_scalar, arguments)
        inputs = list(self._find_distributed_inputs(arguments))
        batch_dims = _select_batch_dims(inputs, self._find_batch_dims(inputs))
        local_arguments = [
            _extract_shards(
                value, [_get_placement(name, dim) for dim in batch_dims], batch_dims
            )
            for name, value in zip(self._input_names, arguments, strict=True)
        ]
        results = self._overload.unpack_results(self._overload.call(local_arguments))
        saved_inputs = [value for name, value in inputs if name in self._residual_names]

        def distribute_result(index: int, result: Any) -> Any:
            if not isinstance(result, Tensor):
                return [distribute_result(index, element) for element in result]
            # An in-place op on a DTensor does not change the version of its shard.
            if needs_grad and self._is_saved_output(index):
                result = result.clone()
            if result.requires_grad:
                result = _CheckBackward.apply(result, saved_inputs)
            return _wrap_shard(result, index, mesh, batch_dims)

        return [distribute_result(*entry) for entry in enumerate(results)]

    def _is_saved_output(self, index: int) -> bool:
        return not self._residual_names.isdisjoint(self._output_names[index:][:1])


class _CheckBackward(torch.autograd.Function):
    """An identity whose backward raises if the gradient on the shards would be wrong.

    That includes an in-place modification of `dtensors`, whose shards the op has saved.
    """

    @staticmethod
    @override
    def forward(ctx: Any, result: Tensor, dtensors: Sequence[Tensor]) -> Tensor:
        ctx.save_for_backward(*dtensors)
        return result

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors
        if torch.is_grad_enabled() and not internals.version.torch_at_least(2, 16):
            raise UnsupportedError(
                "create_graph=True on DTensors needs torch 2.16 or later: in earlier "
                "versions, the backward of `to_local` is not differentiable."
            )
        return grads[0], None


def _select_batch_dims(
    inputs: Sequence[tuple[str, DTensor]], candidates: Sequence[BatchDim]
) -> list[BatchDim | None]:
    """For each mesh dimension, keep the valid sharding of the largest input that has one."""
    largest_first = sorted(inputs, key=lambda entry: -entry[1].numel())
    return [
        next(
            (
                candidate
                for name, tensor in largest_first
                for candidate in candidates
                if name in candidate.input_dims
                and tensor.placements[mesh_dim] == _get_placement(name, candidate)
            ),
            None,
        )
        for mesh_dim in range(inputs[0][1].device_mesh.ndim)
    ]


def _get_placement(input_name: str, batch_dim: BatchDim | None) -> Placement:
    if batch_dim is None or input_name not in batch_dim.input_dims:
        return Replicate()
    return Shard(batch_dim.input_dims[input_name])


def _extract_shards(
    value: Any, placements: Sequence[Placement], batch_dims: Sequence[BatchDim | None]
) -> Any:
    """Replace each DTensor in `value` with its shard under `placements`."""
    # The gradient of an input that broadcasts against shards is a sum over the shards.
    grad_placements = [
        Partial() if batch_dim and placement.is_replicate() else placement
        for placement, batch_dim in zip(placements, batch_dims, strict=True)
    ]

    def get_shard(tensor: Any) -> Any:
        # The backward of `redistribute` would reduce a partial gradient immediately.
        if tensor.placements != tuple(placements):
            tensor = tensor.redistribute(placements=placements)
        return tensor.to_local(grad_placements=grad_placements)

    return utils.map_tensors(get_shard, value)


def _wrap_shard(
    shard: Tensor, output_index: int, mesh: Any, batch_dims: Sequence[BatchDim | None]
) -> DTensor:
    shape = list(shard.shape)
    placements: list[Placement] = [Replicate()] * len(batch_dims)
    for mesh_dim, batch_dim in enumerate(batch_dims):
        if batch_dim:
            dim = shard.ndim + batch_dim.output_dims[output_index]
            shape[dim], placements[mesh_dim] = batch_dim.size, Shard(dim)
    strides: list[Any] = [1] * len(shape)
    for dim in reversed(range(1, len(shape))):
        strides[dim - 1] = strides[dim] * torch.sym_max(shape[dim], 1)
    return DTensor.from_local(
        shard, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )
