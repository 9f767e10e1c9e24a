"""Builds the diagram of training graphs, an exported program or a graph module."""

from collections.abc import Iterable, Mapping

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputSpec, OutputSpec

from gradsmith.errors import GradsmithError
from gradsmith.graph import Slot, TrainingGraphs
from gradsmith.graph.tracing.session import acquire_build_lock
from gradsmith.view.diagram import Graph, assign_saved_bytes, mark_recomputations
from gradsmith.view.readers.fx_reader import AnnotatedModule, FxReader, SignatureEntry
from gradsmith.view.source_location import infer_module_paths
from gradsmith.view.value_formatting import get_recorded_value

#: The node kind for each member of torch.export's `InputKind` and `OutputKind`.
_NODE_KINDS_BY_EXPORT_KIND = {
    "USER_INPUT": "input",
    "PARAMETER": "parameter",
    "BUFFER": "buffer",
    "CONSTANT_TENSOR": "constant",
    "CUSTOM_OBJ": "constant",
    "TOKEN": "token",
    "BUFFER_MUTATION": "mutation",
    "PARAMETER_MUTATION": "mutation",
    "USER_INPUT_MUTATION": "mutation",
    "GRADIENT_TO_PARAMETER": "gradient",
    "GRADIENT_TO_USER_INPUT": "gradient",
}


@acquire_build_lock()
def read_diagram(graphs: object) -> Graph:
    """Return the diagram of `graphs`. Raise `GradsmithError` for an unsupported type."""
    if isinstance(graphs, ExportedProgram):
        return read_graph_module(graphs.graph_module, graphs)
    if isinstance(graphs, fx.GraphModule):
        return read_graph_module(graphs, None)
    if isinstance(graphs, TrainingGraphs):
        return read_phases("training graph", annotate_phases(graphs))
    raise GradsmithError(
        f"Cannot visualize a {type(graphs).__name__}. graphs must be the result of "
        "gradsmith.build_backward(model, args), an ExportedProgram or an fx.GraphModule."
    )


def read_phases(name: str, phases: Mapping[str, AnnotatedModule]) -> Graph:
    """Return one diagram of all `phases`, with edges from saved values to their users."""
    reader = FxReader(name)
    for phase, annotated in phases.items():
        reader.read_module(annotated, phase)
    infer_module_paths(reader.graph.nodes)
    mark_recomputations(reader.graph.nodes)
    assign_saved_bytes(reader.graph.nodes)
    return reader.graph


def read_graph_module(module: fx.GraphModule, program: ExportedProgram | None) -> Graph:
    """Return the diagram of `module`, with the signature of `program` if there is one."""
    annotated = AnnotatedModule(module, {}, ())
    if program is not None:
        inputs = _match_export_inputs(module, program)
        outputs = list(map(_convert_export_spec, program.graph_signature.output_specs))
        annotated = AnnotatedModule(module, inputs, outputs)
    return read_phases("graph", {"": annotated})


def annotate_phases(graphs: TrainingGraphs) -> dict[str, AnnotatedModule]:
    """Return the forward and backward modules with their signatures, by phase."""
    signature, output_paths = graphs.signature, graphs.list_output_paths()

    def convert_named_slot(slot: Slot) -> SignatureEntry:
        entry = convert_slot(slot)
        if slot.kind in ("output", "tangent") and isinstance(slot.target, int):
            return entry._replace(target=output_paths[slot.target] or entry.target)
        return entry

    def annotate_module(
        module: fx.GraphModule, inputs: Iterable[Slot], outputs: Iterable[Slot]
    ) -> AnnotatedModule:
        entries = {slot.name: convert_named_slot(slot) for slot in inputs}
        return AnnotatedModule(module, entries, list(map(convert_named_slot, outputs)))

    return {
        "forward": annotate_module(
            graphs.forward, signature.forward_inputs, signature.forward_outputs
        ),
        "backward": annotate_module(
            graphs.backward, signature.backward_inputs, signature.backward_outputs
        ),
    }


def convert_slot(slot: Slot) -> SignatureEntry:
    """Return the signature entry for a slot of a training graph."""
    target = "" if slot.target is None else str(slot.target)
    return SignatureEntry(str(slot.kind), target, slot.name)


def _convert_export_spec(spec: InputSpec | OutputSpec) -> SignatureEntry:
    kind = _NODE_KINDS_BY_EXPORT_KIND.get(spec.kind.name, "output")
    return SignatureEntry(kind, spec.target or "")


def _match_export_inputs(
    module: fx.GraphModule, program: ExportedProgram
) -> dict[str, SignatureEntry]:
    """Map the name of each placeholder of `module` to the matching input of `program`.

    Matches by name. If no name matches, as after retracing, matches by position.
    """
    entries = {}
    input_specs = program.graph_signature.input_specs
    original_placeholders = _get_placeholders(program.graph_module)
    for original, spec in zip(original_placeholders, input_specs, strict=False):
        entry = _convert_export_spec(spec)
        entries[original.name] = entry._replace(
            target=entry.target or original.name,
            example_value=get_recorded_value(original),
        )
    placeholders = _get_placeholders(module)
    name_matches = {
        node.name: match
        for node in placeholders
        if (match := entries.get(node.name) or entries.get(str(node.target)))
    }
    if not name_matches and len(placeholders) == len(entries):
        names = [node.name for node in placeholders]
        return dict(zip(names, entries.values(), strict=True))
    return name_matches


def _get_placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]
