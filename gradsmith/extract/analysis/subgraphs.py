"""Mines subgraphs from forward graphs, and deduplicates them by structure."""

import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from gradsmith.extract.analysis.fusible_regions import find_fusible_regions
from gradsmith.extract.analysis.input_constraints import constrain_inputs
from gradsmith.extract.analysis.repeated_sequences import find_repeated_spans
from gradsmith.extract.analysis.strides import insert_stride_restoration
from gradsmith.extract.format.program import EFFECT, VIEW, Program, rename_values
from gradsmith.extract.format.sample_files import (
    SUBGRAPH_SOURCES_FILE,
    SampleFiles,
    compute_digest,
    encode_json,
    render_sample_files,
)
from gradsmith.gc_control import pause_gc

TYPICAL, FUSIBLE = SUBGRAPH_KINDS = ("typical", "fusible")
_MAX_OPS_PER_NAME = 3


@dataclass
class Subgraph:
    name: str
    #: The program's JSON, compressed because there can be thousands of subgraphs.
    compressed_program: bytes
    #: Maps each sample's name to the [start, end) call ranges of the occurrences.
    sources: dict[str, list[list[int]]] = field(default_factory=dict)

    def render_files(self) -> SampleFiles:
        """Return the files of the subgraph as a sample."""
        program = Program.from_json(zlib.decompress(self.compressed_program))
        metas = constrain_inputs(program, has_inferred_bounds=True)
        files = render_sample_files(
            program, [meta._replace(stride=None) for meta in metas]
        )
        return files | {SUBGRAPH_SOURCES_FILE: encode_json(self.sources)}


@pause_gc()
def mine_subgraphs(
    sample_names: Sequence[str],
    load_program: Callable[[str], Program],
    kinds: Sequence[str],
    size_range: tuple[int, int],
) -> dict[str, list[Subgraph]]:
    """Return the distinct subgraphs of each of `kinds` in the samples `sample_names`.

    `size_range` is the minimum and maximum call count of a typical subgraph. The
    maximum also applies to a fusible subgraph.
    """
    spans: list[list[tuple[int, int]]] = [[] for _ in sample_names]
    if TYPICAL in kinds:
        tokens = (_iter_tokens(load_program(name)) for name in sample_names)
        spans = find_repeated_spans(tokens, *size_range)
    subgraphs: dict[str, dict[str, Subgraph]] = {kind: {} for kind in kinds}
    for name, typical_spans in zip(sample_names, spans, strict=True):
        program = load_program(name)
        regions: list[tuple[str, Sequence[int]]] = [
            (TYPICAL, range(*span)) for span in typical_spans
        ]
        if FUSIBLE in kinds:
            regions += [
                (FUSIBLE, region)
                for region in find_fusible_regions(program, size_range[1])
            ]
        extractor = _SubgraphExtractor(program)
        for kind, call_indices in regions:
            if (subprogram := extractor.extract_subgraph(call_indices)) is not None:
                structure_digest = _compute_structure_digest(subprogram)
                if structure_digest not in subgraphs[kind]:
                    compressed_program = zlib.compress(subprogram.to_json(), 1)
                    subgraphs[kind][structure_digest] = Subgraph(
                        _make_subgraph_name(subprogram, structure_digest),
                        compressed_program,
                    )
                occurrences = subgraphs[kind][structure_digest].sources.setdefault(
                    name, []
                )
                occurrences.append([call_indices[0], call_indices[-1] + 1])
    return {kind: list(by_digest.values()) for kind, by_digest in subgraphs.items()}


def _iter_tokens(program: Program) -> Iterator[str | None]:
    """Yield the target of each call, or None if no subgraph may contain it."""
    dynamic_values = set(program.dynamic_values)
    for call in program.calls:
        is_barrier = (
            call.kind == EFFECT
            or call.op.startswith("as_strided")
            or not dynamic_values.isdisjoint([*call.inputs, *call.results])
        )
        yield None if is_barrier else sys.intern(call.target)


class _SubgraphExtractor:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.tokens = list(_iter_tokens(program))
        self.users: dict[str | None, set[int]] = {
            name: {-1} for name in program.outputs
        }
        for index, call in enumerate(program.calls):
            for name in call.inputs:
                self.users.setdefault(name, set()).add(index)

    def extract_subgraph(self, call_indices: Sequence[int]) -> Program | None:
        """Return the calls at `call_indices` as a program with canonical value names.

        Return None if they are all views, contain a barrier or have no output.
        """
        program, region = self.program, set(call_indices)
        calls = [program.calls[index] for index in call_indices]
        if all(call.kind == VIEW for call in calls) or not all(
            self.tokens[index] for index in call_indices
        ):
            return None
        new_names: dict[str, str] = {}
        inputs: list[str] = []
        outputs = []
        for call in calls:
            for name in call.inputs:
                if name not in new_names:
                    new_names[name] = f"input_{len(inputs)}"
                    inputs.append(new_names[name])
            for name in filter(None, call.results):
                new_names[name] = f"{call.op.lstrip('_')}_{len(new_names)}"
                if not self.users.get(name, region) <= region:
                    outputs.append(new_names[name])
        values = {
            new_name: program.values[old_name]._replace(name=new_name)
            for old_name, new_name in new_names.items()
        }
        subprogram = Program(
            inputs, [rename_values(call, new_names) for call in calls], outputs, values
        )
        return insert_stride_restoration(subprogram) if outputs else None


def _compute_structure_digest(subprogram: Program) -> str:
    calls = [
        (call.target, call.args, call.kwargs, call.results) for call in subprogram.calls
    ]
    inputs = [subprogram.values[name].shape_and_dtype for name in subprogram.inputs]
    return compute_digest(repr((calls, inputs, subprogram.outputs)).encode())


def _make_subgraph_name(subprogram: Program, structure_digest: str) -> str:
    ops = {call.op.strip("_")[:24]: 0 for call in subprogram.calls if call.kind != VIEW}
    return "-".join([*list(ops)[:_MAX_OPS_PER_NAME], structure_digest[:16]])
