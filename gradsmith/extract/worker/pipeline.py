"""Extracts one sample: builds its graphs, then renders and checks its files."""

import traceback
from dataclasses import replace
from typing import Any

import torch

from gradsmith.errors import GradsmithError
from gradsmith.extract.analysis.fusible_regions import is_single_kernel
from gradsmith.extract.analysis.input_constraints import (
    annotate_value_ranges,
    constrain_inputs,
)
from gradsmith.extract.analysis.strides import insert_stride_restoration
from gradsmith.extract.format.jobs import (
    BACKWARD,
    EXTRACTED,
    FAILED,
    FORWARD,
    NO_GRADIENT,
    ORIGINAL,
    Job,
    JobResult,
)
from gradsmith.extract.format.program import Program
from gradsmith.extract.format.sample_files import (
    HASH_FILE,
    SampleFiles,
    compute_digest,
    render_sample_files,
)
from gradsmith.extract.frontend.graph_conversion import ConvertedGraph, convert_graphs
from gradsmith.extract.frontend.model_loader import LoadedModel
from gradsmith.extract.frontend.sample_loader import ParsedSample
from gradsmith.extract.worker.numerical_check import check_against_eager
from gradsmith.extract.worker.shape_check import check_output_shapes
from gradsmith.graph import Kind
from gradsmith.version import __version__

_TRAINING_OPS = ("bernoulli", "native_dropout", "_native_batch_norm_legit_functional")
_MAX_MESSAGE_LENGTH = 2000


def run_job(job: Job) -> JobResult:
    """Run `job`. An exception becomes a result with the outcome `FAILED`."""
    try:
        return _extract_sample(job)
    except (Exception, SystemExit) as error:  # User code can raise anything.
        return JobResult(
            FAILED, _format_error(error, job.location)[:_MAX_MESSAGE_LENGTH]
        )


def _format_error(error: BaseException, location: str) -> str:
    """Format `error`, prefixed with its innermost frame in the sample's code."""
    if isinstance(error, GradsmithError):
        return str(error)
    source_prefixes = (
        location.rpartition(":")[0] or location,
        FORWARD,
        BACKWARD,
        ORIGINAL,
    )
    frame_locations = [
        f"{frame.f_code.co_filename}:{line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename.startswith(source_prefixes)
    ]
    return f"{''.join(frame_locations[-1:])}{type(error).__name__}: {error}"


def _extract_sample(job: Job) -> JobResult:
    options = job.options
    is_directory = job.files is not None
    source = (
        LoadedModel.load(job.location)
        if job.files is None
        else ParsedSample.parse(job.files, job.location)
    )
    flat_model = source.make_flat_model(options.training)
    graphs = flat_model.build_graphs(options.primitives, options.strict)
    forward, backward = convert_graphs(graphs, flat_model)
    forward.program = annotate_value_ranges(forward.program)
    backward.program = replace(backward.program, values=forward.program.values)
    trace = (
        _remove_saved_outputs(forward).program.to_json() if job.returns_trace else None
    )
    if not backward.outputs:
        return JobResult(NO_GRADIENT, trace=trace)

    gradient_targets = {slot["target"] for slot in backward.outputs}
    has_training_ops = any(call.op in _TRAINING_OPS for call in forward.program.calls)
    report_fields: dict[str, Any] = {
        "behaviour": (
            "training" if options.training or has_training_ops else "inference"
        ),
        "fallbacks": graphs.fallbacks,
    }
    if flat_model.adapter.inference_norm_count:
        report_fields["norms_left_in_inference"] = (
            flat_model.adapter.inference_norm_count
        )
    if job.checks_backward_fusion:
        report_fields["backward_is_fusible"] = is_single_kernel(backward.program)
    signature_fields = report_fields | {
        "torch_version": str(torch.__version__),
        "gradsmith_version": __version__,
        "primitives": options.primitives,
        "fixed": flat_model.adapter.specialized_values,
        "without_gradient": [
            meta.name for meta in flat_model.metas if meta.name not in gradient_targets
        ],
    }
    files_by_role = {
        FORWARD: _render_checked_files(FORWARD, forward, signature_fields),
        BACKWARD: _render_checked_files(BACKWARD, backward, signature_fields),
    }
    if options.verify:
        check_against_eager(
            flat_model, forward, backward, files_by_role, options.primitives
        )
    report_fields |= {
        "verified": options.verify,
        "forward_ops": len(forward.program.calls),
        "backward_ops": len(backward.program.calls),
        "gradients": len(backward.outputs),
        "structure": _compute_structure_digest(files_by_role, forward.program),
    }
    if not is_directory:
        if options.training:
            flat_model = source.make_flat_model(training=False)
            forward, _ = convert_graphs(
                flat_model.build_graphs(options.primitives, False), flat_model
            )
        files_by_role[ORIGINAL] = _render_checked_files(
            ORIGINAL, _remove_saved_outputs(forward), None
        )
    return JobResult(
        EXTRACTED, files_by_role=files_by_role, report_fields=report_fields, trace=trace
    )


def _remove_saved_outputs(forward: ConvertedGraph) -> ConvertedGraph:
    outputs = [slot for slot in forward.outputs if slot["kind"] != Kind.SAVED]
    program = forward.program.prune([slot["name"] for slot in outputs])
    return ConvertedGraph(program, forward.inputs, outputs)


def _render_checked_files(
    role: str, graph: ConvertedGraph, signature: dict[str, Any] | None
) -> SampleFiles:
    """Render the files of `graph`, and check their output shapes."""
    metas = constrain_inputs(graph.program, has_inferred_bounds=role == BACKWARD)
    program = insert_stride_restoration(
        graph.program, preserve_output_strides=role == FORWARD
    )
    if signature is not None:
        slots = {"inputs": graph.inputs, "outputs": graph.outputs}
        signature = {"graph": role, **signature, **slots}
    parameter_names = {
        slot["name"] for slot in graph.inputs if slot["kind"] == Kind.PARAMETER
    }
    files = render_sample_files(program, metas, parameter_names, signature)
    check_output_shapes(files, role, program)
    return files


def _compute_structure_digest(
    files_by_role: dict[str, SampleFiles], forward: Program
) -> str:
    """Return a digest of the graphs and of the shapes and dtypes of the inputs."""
    inputs = [forward.values[name].shape_and_dtype for name in forward.inputs]
    return compute_digest(
        repr([inputs, [files[HASH_FILE] for files in files_by_role.values()]]).encode()
    )
