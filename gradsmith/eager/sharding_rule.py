"""The dimensions along which a generated op can run on the shards of its inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class BatchDim(NamedTuple):
    """One dimension that all outputs have, and along which the op is elementwise."""

    size: int
    #: Its index in each input that has it. The other inputs broadcast along it.
    input_dims: Mapping[str, int]
    #: Its index in each output, counted from the end.
    output_dims: Sequence[int]


@dataclass(frozen=True)
class ShardingRule:
    """The generator's analysis of an op's formulas. By default, nothing is sharded."""

    #: The number of trailing dimensions of each tensor that the op needs whole.
    input_core_ranks: Mapping[str, int] = field(default_factory=dict)
    output_core_ranks: Sequence[int] = ()
    #: A dimension can be sharded only if one input of each group has it.
    shape_sources: Sequence[Sequence[str]] = ()

    def find_batch_dims(
        self, shapes: Mapping[str, Sequence[int]]
    ) -> Iterator[BatchDim]:
        """Yield the shardable dimensions of a call whose tensor inputs have `shapes`."""
        if not self.input_core_ranks:
            return
        batch_ranks = {
            name: len(shape) - self.input_core_ranks[name]
            for name, shape in shapes.items()
        }
        for distance in range(max(batch_ranks.values()), 0, -1):
            input_dims = {
                name: rank - distance
                for name, rank in batch_ranks.items()
                if rank >= distance and shapes[name][rank - distance] != 1
            }
            sizes = [shapes[name][dim] for name, dim in input_dims.items()]
            if all(input_dims.keys() & group for group in self.shape_sources) and all(
                size == sizes[0] for size in sizes
            ):
                output_dims = [-rank - distance for rank in self.output_core_ranks]
                yield BatchDim(sizes[0], input_dims, output_dims)
