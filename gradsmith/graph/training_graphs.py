"""`TrainingGraphs`, the result of `build_backward`."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, fx, nn

from gradsmith import display, internals
from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.graph.capture.model_capture import MODULE_TRACERS, capture_model
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.fx.builder import FxBuilder
from gradsmith.graph.ir.signature import Kind, Signature
from gradsmith.graph.memory_report import MemoryReport, build_memory_report
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.runtime.dispatcher import Call
from gradsmith.graph.runtime.runner import Runner
from gradsmith.graph.runtime.training_module import make_training_module
from gradsmith.graph.tracing.session import acquire_build_lock
from gradsmith.graph.tracing.tracer import Tracer


def parse_compiler(compiler: str | None) -> bool:
    """Return whether the argument `compiler` selects Inductor."""
    if compiler not in (None, "inductor"):
        raise GradsmithError(f'compiler must be None or "inductor", not {compiler!r}.')
    return compiler is not None


class TrainingGraphs:
    """The forward and backward graphs of one model. Each is made on first use."""

    def __init__(self, captured: CaptureResult) -> None:
        self._captured = captured
        self._partition = Partition(captured.program)
        if self._partition.budget_error is not None:
            raise self._partition.budget_error
        self._runners: dict[bool, Runner] = {}
        self._original_graphs: dict[str, Any] = {}
        #: The operators and Functions that had no rule, so their own backward was used.
        self.fallbacks: list[str] = list(self._partition.derivative.fallbacks)

    @cached_property
    def forward(self) -> fx.GraphModule:
        """Takes the state and the inputs; returns mutations, outputs and saved values."""
        return self._build_graph_module("forward")

    @cached_property
    def backward(self) -> fx.GraphModule:
        """Takes the saved values and the tangents; returns the gradients."""
        return self._build_graph_module("backward")

    @cached_property
    def joint(self) -> fx.GraphModule:
        """Takes the forward's inputs and the tangents; returns all but the saved values."""
        module = self._build_graph_module("joint")
        MODULE_TRACERS[module] = _JointGraphTracer(self._partition, module.code)
        return module

    @cached_property
    def signature(self) -> Signature:
        return self._builder.build_signature()

    @cached_property
    def constants(self) -> dict[str, Tensor]:
        """The value of each forward input of kind constant, by the name of its node."""
        partition, tensors = self.get_partition()
        return {
            self._builder.names[graph_argument.value]: tensors[graph_argument.value]
            for graph_argument in partition.forward.inputs
            if graph_argument.kind == Kind.CONSTANT
        }

    def list_output_paths(self) -> list[str]:
        """Return the path of each output in the model's result, such as "loss"."""
        return list(self._captured.output_structure.iterate_leaf_paths())

    def get_partition(self) -> tuple[Partition, dict[Any, Any]]:
        """Return the graphs before conversion to FX, and the example of each input."""
        real_inputs = {
            source.graph_argument.value: source.real
            for source in self._captured.sources
        }
        values = [
            graph_argument.value for graph_argument in self._partition.forward.inputs
        ]
        return self._partition, {
            value: real_inputs.get(value, value.literal) for value in values
        }

    def module(self, rebuild: bool = True, compiler: str | None = None) -> nn.Module:
        """Return a module called like the model, whose backward runs the backward graph.

        Args:
            rebuild: Build and cache other graphs for a call that these do not fit. If
                False, or if a graph was edited, such a call raises GuardError.
            compiler: "inductor" compiles each graph with Inductor on its first use.
        """
        uses_inductor = parse_compiler(compiler)

        def build_copy(model: Any) -> nn.Module:
            original_capture = self._captured
            with acquire_build_lock():
                captured = capture_model(
                    model,
                    original_capture.arguments,
                    original_capture.wrt,
                    original_capture.program.options,
                )
                return TrainingGraphs(captured).module(rebuild, compiler)

        call = self.make_call(rebuild, uses_inductor)
        return make_training_module(call, build_copy)

    def memory_report(self) -> MemoryReport:
        """Return the predicted peak memory of a step in `module()`, and the saved values."""
        with acquire_build_lock():
            return build_memory_report(self._partition, self._builder.names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graphs and the current weights as a `.pt2` archive, for `gradsmith.load`."""
        from gradsmith.graph.export.archive import save_archive

        self._reject_export_of_edits()
        with acquire_build_lock():
            save_archive(self._captured, self._partition, Path(path))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the joint graph as ONNX, and the weights beside it with the suffix `.npz`."""
        from gradsmith.graph.export.joint_program import build_primitive_joint_program
        from gradsmith.graph.export.onnx_model import write_onnx_model

        self._reject_export_of_edits()
        write_onnx_model(build_primitive_joint_program(self._captured), Path(path))

    def _reject_export_of_edits(self) -> None:
        for name in ("forward", "backward", "joint"):
            if self._get_edited_graph(name) is not None:
                raise UnsupportedError(
                    f"The {name} graph was edited or hooked, and the file would hold the "
                    "original. Export that GraphModule with torch.export instead."
                )

    def __repr__(self) -> str:
        partition = self._partition
        return (
            f"TrainingGraphs({len(partition.forward.nodes)} forward calls, "
            f"{len(partition.backward.nodes)} backward calls, {len(partition.saved)} saved values, "
            f"fallbacks={self.fallbacks})"
        )

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """Return the image of the graphs that a notebook displays."""
        return display.render_mime_bundle(self)

    @cached_property
    def _builder(self) -> FxBuilder:
        with acquire_build_lock():
            return FxBuilder(self._partition)

    def _build_graph_module(self, name: str) -> fx.GraphModule:
        with acquire_build_lock():
            module: fx.GraphModule = getattr(self._builder, f"build_{name}")()
        self._original_graphs[name] = module, module.code
        return module

    @cached_property
    def call(self) -> Call:
        """The dispatcher of `module(rebuild=False)`, without the `nn.Module` wrapper."""
        return self.make_call(rebuild=False)

    def make_call(self, rebuild: bool, uses_inductor: bool = False) -> Call:
        """Return a dispatcher, which rebuilds if `rebuild` is set and no graph is edited."""

        def can_rebuild() -> bool:
            return rebuild and not (
                self._get_edited_graph("forward") or self._get_edited_graph("backward")
            )

        captured = self._captured.extended or self._captured
        if uses_inductor not in self._runners:
            self._runners[uses_inductor] = self._make_runner(uses_inductor)
        return Call(captured, self._runners[uses_inductor], can_rebuild, self.fallbacks)

    def _make_runner(self, uses_inductor: bool) -> Runner:
        with acquire_build_lock():
            if (extended := self._captured.extended) is None:
                return Runner(self._partition, self._get_edited_graph, uses_inductor)
            return Runner(
                Partition(extended.program), self._reject_edited_graph, uses_inductor
            )

    def _reject_edited_graph(self, name: str) -> None:
        if self._get_edited_graph(name) is not None:
            raise UnsupportedError(
                f"module() cannot run an edited {name} graph, because the model stores "
                "tensors in its attributes which that graph lacks. Return them instead."
            )

    def _get_edited_graph(self, name: str) -> Any:
        """Return the graph `name` if it was recompiled, hooked or replaced, or else None."""
        module = vars(self).get(name)
        if module is None:
            return None
        original_module, code = self._original_graphs.get(name, (None, None))
        is_original = module is original_module and module.code is code
        if is_original and "forward" not in vars(module):
            return module if internals.modules.has_forward_hooks(module) else None
        return module


class _JointGraphTracer:
    """Traces a joint graph from its tape, whose custom gradients FX cannot represent."""

    def __init__(self, partition: Partition, code: str) -> None:
        self.partition, self.code = partition, code

    def __call__(self, tracer: Tracer, module: Any, *args: Any) -> Any:
        if module.code != self.code:
            return None
        partition = self.partition
        program, derivative = partition.program.build_joint()
        graph_arguments = [*partition.forward.inputs, *derivative.tangents.values()]
        values = {}
        for graph_argument, value in zip(
            graph_arguments, tracer.read_values(args), strict=True
        ):
            if graph_argument.any_strides:
                value = tracer.tape.restride(value, value.layout.contiguous(), False)
            values[graph_argument.value] = value
        program.replay(tracer.tape, values)
        results = [*partition.program.results, *program.results]
        return tuple(
            tracer.wrap_attached(values.get(graph_argument.value, graph_argument.value))
            for graph_argument in results
        )
