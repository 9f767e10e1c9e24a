"""`MemoryReport`, the result of `TrainingGraphs.memory_report`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gradsmith.graph.ir.graph import GraphArgument
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import get_storage_owner
from gradsmith.graph.passes.cost_model import count_storage_bytes, get_example_size
from gradsmith.graph.passes.partition import Partition

_PRINTED_ROW_COUNT = 10


class SavedValue(NamedTuple):
    """A storage that the forward allocates and keeps for the backward."""

    #: The name of the FX node that allocates it.
    name: str
    byte_count: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    module: str
    source: tuple[str, int] | None


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """The predicted memory of one training step. Dynamic sizes have their example values."""

    #: The peak above the parameters, their gradients, the buffers and the inputs.
    peak_bytes: int
    parameter_bytes: int
    gradient_bytes: int
    #: `peak_bytes` counts the outputs other than a scalar loss only until the forward ends.
    output_bytes: int
    #: The largest first.
    saved_values: tuple[SavedValue, ...]

    @property
    def saved_bytes(self) -> int:
        return sum(value.byte_count for value in self.saved_values)

    @property
    def saved_bytes_by_module(self) -> dict[str, int]:
        """The bytes that each module's own operators save, without its children's."""
        return self._sum_by_field("module")

    @property
    def saved_bytes_by_source(self) -> dict[tuple[str, int] | None, int]:
        return self._sum_by_field("source")

    def _sum_by_field(self, name: str) -> dict[Any, int]:
        totals: Counter[Any] = Counter()
        for value in self.saved_values:
            totals[getattr(value, name)] += value.byte_count
        return dict(totals.most_common())

    def __repr__(self) -> str:
        lines = [
            f"{_format_bytes(self.peak_bytes)}  predicted peak, above the next two",
            f"{_format_bytes(self.parameter_bytes)}  parameters",
            f"{_format_bytes(self.gradient_bytes)}  gradients",
            f"{_format_bytes(self.saved_bytes)}  saved for the backward",
        ]
        if self.saved_values:
            lines += ["", "Largest saved values:"]
        for value in self.saved_values[:_PRINTED_ROW_COUNT]:
            dtype = str(value.dtype).removeprefix("torch.")
            source = "{}:{}".format(*value.source) if value.source else ""
            columns = f"{value.name} {dtype}{list(value.shape)}", value.module, source
            lines.append(
                "  ".join(filter(None, (_format_bytes(value.byte_count), *columns)))
            )
        return "\n".join(lines)


def build_memory_report(partition: Partition, names: Mapping[Any, str]) -> MemoryReport:
    """Return the report of `partition`. `names` has the FX name of each node."""
    saved_values = [
        SavedValue(
            names.get(owner) or names[owner.node],
            count_storage_bytes(owner),
            tuple(map(get_example_size, owner.layout.shape)),
            owner.layout.dtype,
            owner.node.provenance.module,
            owner.node.provenance.source,
        )
        for owner in dict.fromkeys(map(get_storage_owner, partition.saved.values()))
        if owner.node is not None and owner.layout is not None
    ]
    saved_values.sort(key=lambda value: -value.byte_count)
    return MemoryReport(
        peak_bytes=partition.simulate_step().peak_bytes,
        parameter_bytes=_sum_bytes(partition.forward.inputs, Kind.PARAMETER),
        gradient_bytes=_sum_bytes(partition.backward.outputs, Kind.GRADIENT),
        output_bytes=_sum_bytes(partition.forward.outputs, Kind.OUTPUT),
        saved_values=tuple(saved_values),
    )


def _sum_bytes(arguments: Iterable[GraphArgument], kind: Kind) -> int:
    return sum(count_storage_bytes(x.value) for x in arguments if x.kind == kind)


def _format_bytes(byte_count: int) -> str:
    for unit, exponent in (("GiB", 30), ("MiB", 20)):
        if byte_count >= 1 << exponent:
            return f"{byte_count / (1 << exponent):7.1f} {unit}"
    return f"{byte_count / 1024:7.1f} KiB"
