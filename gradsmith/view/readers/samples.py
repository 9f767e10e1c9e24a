"""Builds the diagram of a sample, or of a pair that `gradsmith extract` wrote."""

import re
from itertools import islice
from pathlib import Path

from gradsmith.errors import GradsmithError
from gradsmith.extract.format.jobs import BACKWARD, FORWARD
from gradsmith.extract.format.sample_files import MODEL_FILE, SIGNATURE_FILE
from gradsmith.extract.frontend.sample_loader import LoadedSample, load_sample
from gradsmith.graph import Kind, Slot, TrainingGraphs, build_backward
from gradsmith.view.diagram import Graph
from gradsmith.view.readers.dispatch import annotate_phases, convert_slot, read_phases
from gradsmith.view.readers.fx_reader import AnnotatedModule, SignatureEntry

_PHASES_BY_MODE = {FORWARD: "forward", BACKWARD: "backward"}
#: Matches Dynamo's argument name for model state, such as `self.layer1[0].weight`.
_MANGLED_STATE_PATTERN = re.compile(
    r"[Ll]_\w+?((?:_modules_\w+?)*)_(parameter|buffer)s_(\w+?)_?"
)


def read_sample_directory(directory: Path, backward: bool, primitives: bool) -> Graph:
    """Return the diagram of the only sample or extracted pair in `directory`.

    `backward` adds the backward graph of a sample that is not part of a pair, and
    `primitives` lowers to the primitive set.
    """
    directory = _find_single_sample(directory.absolute())
    sample = load_sample(directory)
    if sample.signature is None:
        phases = _trace_input_sample(sample, backward, primitives)
    else:
        samples_by_mode = {sample.signature["graph"]: sample}
        if paired_directory := _find_paired_directory(directory):
            paired_sample = load_sample(paired_directory)
            mode = (paired_sample.signature or sample.signature)["graph"]
            samples_by_mode.setdefault(mode, paired_sample)
        phases = _trace_extracted_samples(samples_by_mode, primitives)
    demangled_phases = {
        phase: AnnotatedModule(
            module,
            {name: _demangle_entry(entry) for name, entry in inputs.items()},
            list(map(_demangle_entry, outputs)),
        )
        for phase, (module, inputs, outputs) in phases.items()
    }
    return read_phases(directory.name, demangled_phases)


def build_sample_graphs(directory: Path, primitives: bool) -> TrainingGraphs:
    """Return the training graphs of the only sample in `directory`."""
    sample = load_sample(_find_single_sample(directory.absolute()))
    if sample.signature is not None:
        raise GradsmithError(
            f"{directory} is an extracted graph, which has no gradient of its own. Pass "
            "the source that it was extracted from."
        )
    return build_backward(sample.module, sample.args, primitives=primitives)


def _find_single_sample(directory: Path) -> Path:
    """Return `directory` if it is a sample, or else the only sample or pair below it.

    For a pair, returns one of its directories. Raises `GradsmithError` if there is no
    candidate or more than one.
    """
    if (directory / MODEL_FILE).is_file():
        return directory
    for file_name in (SIGNATURE_FILE, MODEL_FILE):
        matches = sorted(file.parent for file in islice(directory.rglob(file_name), 3))
        is_pair = len(matches) == 2 and _find_paired_directory(matches[0]) == matches[1]
        if len(matches) == 1 or is_pair:
            return matches[0]
        if matches:
            raise GradsmithError(
                f"{directory} contains multiple samples. Pass one, such as {matches[0]}."
            )
    raise GradsmithError(
        f"{directory} contains no sample: no {MODEL_FILE} was found in it."
    )


def _find_paired_directory(directory: Path) -> Path | None:
    """Return the other directory of an extracted pair, or None if it does not exist."""
    for mode, other_mode in ((FORWARD, BACKWARD), (BACKWARD, FORWARD)):
        stem = directory.name.removesuffix(_PHASES_BY_MODE[mode])
        if stem != directory.name:
            suffix_layout_path = directory.with_name(stem + _PHASES_BY_MODE[other_mode])
            modes_layout_paths = [
                parent.with_name(other_mode) / suffix_layout_path.relative_to(parent)
                for parent in directory.parents
                if parent.name == mode
            ]
            for candidate in (suffix_layout_path, *modes_layout_paths):
                if (candidate / SIGNATURE_FILE).is_file():
                    return candidate
    return None


def _trace_forward(sample: LoadedSample, primitives: bool) -> AnnotatedModule:
    args = [tensor.detach() for tensor in sample.args]
    graphs = build_backward(sample.module, args, primitives=primitives)
    return annotate_phases(graphs)["forward"]


def _trace_input_sample(
    sample: LoadedSample, backward: bool, primitives: bool
) -> dict[str, AnnotatedModule]:
    """Trace a sample that has no signature file, and return its modules by phase."""
    if not backward:
        return {"forward": _trace_forward(sample, primitives)}
    graphs = build_backward(sample.module, sample.args, primitives=primitives)
    return annotate_phases(graphs)


def _trace_extracted_samples(
    samples_by_mode: dict[str, LoadedSample], primitives: bool
) -> dict[str, AnnotatedModule]:
    """Trace each sample without differentiating it, and attach its stored signature."""
    # A saved size is a Python int in a sample, so the traced graph has no node for it.
    saved_size_names = {
        entry.slot_name
        for sample in samples_by_mode.values()
        for entry in _get_signature_entries(sample, "inputs")
        if entry.slot_name not in sample.names
    }
    phases = {}
    for mode, phase in _PHASES_BY_MODE.items():
        if sample := samples_by_mode.get(mode):
            module, traced_inputs, _ = _trace_forward(sample, primitives)
            stored_inputs = {
                entry.slot_name: entry
                for entry in _get_signature_entries(sample, "inputs")
            }
            inputs = {
                name: stored_inputs.get(entry.target, entry)
                for name, entry in traced_inputs.items()
            }
            outputs = [
                entry
                for entry in _get_signature_entries(sample, "outputs")
                if entry.slot_name not in saved_size_names
            ]
            phases[phase] = AnnotatedModule(module, inputs, outputs)
    return phases


def _get_signature_entries(sample: LoadedSample, key: str) -> list[SignatureEntry]:
    """Return the entries under `key`, "inputs" or "outputs", of the stored signature."""
    assert sample.signature is not None
    return [
        convert_slot(Slot(Kind(slot["kind"]), slot["name"], slot["target"]))
        for slot in sample.signature[key]
    ]


def _demangle_entry(entry: SignatureEntry) -> SignatureEntry:
    """Replace a Dynamo argument name in `entry.target` with the state's dotted name."""
    match = _MANGLED_STATE_PATTERN.fullmatch(entry.target)
    if match is None:
        return entry
    mangled_modules, state_kind, name = match.groups()
    target = ".".join([*mangled_modules.split("_modules_")[1:], name])
    kind = state_kind if entry.kind == "input" else entry.kind
    return entry._replace(kind=kind, target=target)
