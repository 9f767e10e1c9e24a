"""An op under test, and the methods by which its gradient can be computed."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, override

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradsmith.eager import Controller
from gradsmith.eager.overload import Overload
from gradsmith.eager.utils import collect_tensors, drop_undefined_lists
from gradsmith.makers import OpRule, find_rule
from gradsmith.native.makers import run_cpp_maker
from gradsmith.verify.op_call import (
    OpCall,
    OptionalTensors,
    TensorMask,
    build_tensor_labels,
    flatten_like,
    is_inexact,
    substitute_tensors,
    unflatten_like,
)
from gradsmith.verify.report import (
    MismatchError,
    SkipCheck,
    is_unimplemented_in_torch,
    summarize_exception,
)

#: An op's entry in ops.json.
type OpMetadata = Mapping[str, Any]
#: Whether indices must be unique in the whole tensor, or along each dimension.
type IndexUniqueness = Literal["global", "per_dimension"]
#: Maps a call, its cotangents and a mask of needed gradients to the input gradients.
type GradientFunction = Callable[[OpCall, OptionalTensors, TensorMask], OptionalTensors]

#: Ops whose result is nondeterministic if two indices address the same element.
_OVERWRITING_OP_PATTERNS: dict[IndexUniqueness, str] = {
    "global": r"(\b(index_)?put|index_copy|unpool\dd)\(",
    "per_dimension": r"\bscatter(_src)?\(",
}


class GradientMethod(NamedTuple):
    name: str
    run: GradientFunction
    is_composite: bool = False


class _AttachVjp(torch.autograd.Function):
    """Returns copies of precomputed `outputs` whose backward is `vjp`."""

    @staticmethod
    @override
    def forward(
        ctx: Any,
        vjp: Callable[[OptionalTensors], OptionalTensors],
        outputs: Any,
        differentiable_mask: TensorMask,
        *_inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.vjp_function = vjp
        ctx.set_materialize_grads(False)
        copies = tuple(map(Tensor.clone, outputs))
        pairs = zip(copies, differentiable_mask, strict=True)
        ctx.mark_non_differentiable(
            *(copy for copy, is_differentiable in pairs if not is_differentiable)
        )
        return copies

    @staticmethod
    @override
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, None, None, *ctx.vjp_function(cotangents))


class OpUnderTest:
    """An op of a generated package.

    Args:
        metadata: The op's entry in ops.json.
        backend: The backend on which the package was loaded.
        has_build: Whether the package has a native build, so that C++ makers can run.
        device: The device on which the checks run.
    """

    def __init__(
        self,
        metadata: OpMetadata,
        backend: str = "python",
        has_build: bool = False,
        device: str = "cpu",
    ) -> None:
        self.device = torch.device(device)
        self.metadata, self.name = metadata, str(metadata["name"])
        operator = metadata["operator"]
        self.overload = Overload(operator)
        self.schema = self.overload.schema
        self.rule = find_rule(operator) or OpRule(operator, source="", package="")
        self.maker = self.rule.maker
        #: True if the package defines the op, False if it is one of PyTorch's.
        self.is_new: bool = metadata["is_new"]
        self.traits: Sequence[str] = metadata.get("traits", ())
        self.hints: Mapping[str, Any] = metadata.get("hints", {})
        schema_names = [
            "x" if argument.name == "self" else argument.name
            for argument in self.schema.arguments
        ]
        #: The names in the spec, which may differ from those in the schema.
        self.argument_names: Sequence[str] = metadata.get("arguments") or (
            self.maker.inputs if self.maker else schema_names
        )
        self.output_names = (
            self.maker.outputs
            if self.maker
            else [
                output.name or f"output {index}"
                for index, output in enumerate(self.schema.returns)
            ]
        )
        self.index_uniqueness = self._find_index_uniqueness()
        #: The first method is the reference for the others.
        self.gradient_methods = self._build_gradient_methods(backend, has_build)

    def run_forward(self, call: OpCall) -> Sequence[Any]:
        """Return one value for each output. Random ops always start from the same seed."""
        self._reset_rng()
        return self.overload.unpack_results(self.overload.call(call.arguments))

    def run_composite(self, call: OpCall) -> Sequence[Any]:
        """Like `run_forward`, but call the op's composite without the dispatcher."""
        assert self.rule.composite is not None
        self._reset_rng()
        return self.overload.unpack_results(self.rule.composite(*call.arguments))

    def run_forward_or_skip(self, call: OpCall) -> list[Tensor]:
        """Return the outputs for a dtype or layout that the kernel may reject.

        Raises MismatchError if a generated kernel rejects a call that its composite
        accepts, and SkipCheck for any other rejection.
        """
        try:
            return collect_tensors(self.run_forward(call))
        except Exception as error:
            is_generated = self.is_new and "kernel" not in self.metadata
            if is_generated and not is_unimplemented_in_torch(error):
                with contextlib.suppress(RuntimeError):
                    self.run_composite(call)
                    message = f"only the op raised {summarize_exception(error)}"
                    raise MismatchError(message) from None
            raise SkipCheck from None

    def has_used_rng(self) -> bool:
        """Return whether the latest forward call advanced the default generator."""
        initial_state = torch.Generator(self.device).manual_seed(0).get_state()
        module = (
            torch if self.device.type == "cpu" else torch.get_device_module(self.device)
        )
        return not torch.equal(module.get_rng_state(), initial_state)

    def has_gradient(self, argument_index: int) -> bool:
        if self.maker is None:
            return self.rule.differentiable
        return self.maker.inputs[argument_index] in self.maker.gradients

    def get_differentiable_input_mask(self, call: OpCall) -> list[bool]:
        """Return whether each of `call.tensors` has a gradient."""
        return [
            self.has_gradient(index) and is_inexact(tensor)
            for index, value in enumerate(call.arguments)
            for tensor in collect_tensors([value])
        ]

    def get_differentiable_output_mask(self, results: Sequence[Any]) -> list[bool]:
        """Return whether the rule reads the cotangent of each tensor in `results`."""

        def has_cotangent(index: int) -> bool:
            if self.is_new and self.maker:
                return self.maker.outputs[index] in self.maker.seeds
            is_read = not self.maker or self.maker.outputs[index] in self.maker.seeds
            return is_read and index not in self.metadata.get("auxiliary_outputs", ())

        return [
            has_cotangent(index) and is_inexact(tensor)
            for index, value in enumerate(results)
            for tensor in collect_tensors([value])
        ]

    def get_input_labels(self, call: OpCall) -> list[str]:
        return build_tensor_labels(self.argument_names, call.arguments)

    def get_output_labels(self, results: Sequence[Any]) -> list[str]:
        return build_tensor_labels(self.output_names, results)

    def compute_jvp(self, call: OpCall, tangents: OptionalTensors) -> OptionalTensors:
        """Return the output tangents for the input `tangents`, by forward-mode AD."""
        with forward_ad.dual_level():
            duals = [
                tensor if tangent is None else forward_ad.make_dual(tensor, tangent)
                for tensor, tangent in zip(call.tensors, tangents, strict=True)
            ]
            outputs = collect_tensors(self.run_forward(call.replace_tensors(duals)))
            return [forward_ad.unpack_dual(output).tangent for output in outputs]

    def differentiate_composite(
        self, call: OpCall, cotangents: OptionalTensors, needs_grad: TensorMask
    ) -> OptionalTensors:
        """Return the input gradients that PyTorch's autograd gives for the composite."""
        return differentiate_forward(self.run_composite, call, cotangents, needs_grad)

    def _reset_rng(self) -> None:
        torch.default_generator.manual_seed(0)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(0)

    def _find_index_uniqueness(self) -> IndexUniqueness | None:
        source = f"{self.name}( {self.metadata.get('formula', '')}"
        for uniqueness, pattern in _OVERWRITING_OP_PATTERNS.items():
            if re.search(pattern, source):
                return uniqueness
        return None

    def _build_gradient_methods(
        self, backend: str, has_build: bool
    ) -> list[GradientMethod]:
        if self.maker is None:
            name = "autograd of the composite"
            return [GradientMethod(name, self.differentiate_composite, True)]
        methods = []
        has_kernel = self.metadata["gradient_kernel"]
        for is_composite in (False, True):
            form = "composite" if is_composite or not has_kernel else "kernel"
            if has_kernel or not is_composite:
                for language in ("Python", "C++") if has_build else ("Python",):
                    name = f"{language} {form}"
                    run = functools.partial(self._run_maker, language, is_composite)
                    methods.append(GradientMethod(name, run, is_composite))
            # A compiled backend may run a fused kernel even if the rule names no kernel.
            if self.is_new and (has_kernel or backend != "python" or not is_composite):
                name = f"autograd on the {backend} backend"
                name += ", composite" if is_composite else ""
                run = functools.partial(self._run_autograd, is_composite)
                methods.append(GradientMethod(name, run, is_composite))
        return methods

    def _run_maker(
        self,
        language: str,
        is_composite: bool,
        call: OpCall,
        cotangents: OptionalTensors,
        needs_grad: TensorMask,
    ) -> OptionalTensors:
        assert self.maker is not None
        if any(tensor.requires_grad for tensor in call.tensors):
            results = self._run_forward_with_rule(call)
        else:
            results = self.run_forward(call)
        maker_arguments = (
            call.arguments,
            results,
            drop_undefined_lists(unflatten_like(results, cotangents, None)),
            unflatten_like(call.arguments, needs_grad, False),
        )
        if language == "Python":
            input_grads = self.maker(*maker_arguments).run(is_composite)
        else:
            input_grads = run_cpp_maker(self.rule, *maker_arguments, is_composite)
        return flatten_like(call.arguments, input_grads)

    def _run_forward_with_rule(self, call: OpCall) -> Sequence[Any]:
        """Return results whose backward is the maker, as in a graph, not PyTorch's rule."""
        assert self.maker is not None
        detached_call = call.map_tensors(Tensor.detach)
        results = self.run_forward(detached_call)
        output_mask = self.get_differentiable_output_mask(results)
        needs_grad = [tensor.requires_grad for tensor in call.tensors]

        def run_vjp(cotangents: OptionalTensors) -> OptionalTensors:
            return self._run_maker(
                "Python", True, detached_call, cotangents, needs_grad
            )

        attach_vjp: Any = _AttachVjp.apply
        outputs = attach_vjp(
            run_vjp, collect_tensors(results), output_mask, *call.tensors
        )
        results = substitute_tensors(results, outputs)
        intermediates = self.maker.intermediates
        composite_results = self.run_composite(call) if intermediates else results
        return [
            (composite_results if name in intermediates else results)[index]
            for index, name in enumerate(self.maker.outputs)
        ]

    def _run_autograd(
        self,
        is_composite: bool,
        call: OpCall,
        cotangents: OptionalTensors,
        needs_grad: TensorMask,
    ) -> OptionalTensors:
        with Controller.composite() if is_composite else contextlib.nullcontext():
            return differentiate_forward(self.run_forward, call, cotangents, needs_grad)


def differentiate_forward(
    function: Callable[[OpCall], Sequence[Any]],
    call: OpCall,
    cotangents: OptionalTensors,
    needs_grad: TensorMask,
) -> OptionalTensors:
    """Return the VJP of `function`, which is differentiable if `call` requires grad."""
    create_graph = any(tensor.requires_grad for tensor in call.tensors)
    inputs = [
        tensor if create_graph else tensor.detach().requires_grad_(is_needed)
        for tensor, is_needed in zip(call.tensors, needs_grad, strict=True)
    ]
    outputs = collect_tensors(function(call.replace_tensors(inputs)))
    return compute_vjp(outputs, cotangents, inputs, create_graph)


def compute_vjp(
    outputs: OptionalTensors,
    cotangents: OptionalTensors,
    inputs: Sequence[Tensor],
    create_graph: bool = False,
) -> OptionalTensors:
    """Call `torch.autograd.grad`, skipping None and tensors that do not require grad."""
    active_outputs, active_cotangents = [], []
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if output is not None and cotangent is not None and output.requires_grad:
            active_outputs.append(output)
            active_cotangents.append(cotangent)
    active_inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not active_outputs or not active_inputs:
        return [None] * len(inputs)
    grads = iter(
        torch.autograd.grad(
            active_outputs,
            active_inputs,
            active_cotangents,
            allow_unused=True,
            create_graph=create_graph,
        )
    )
    return [next(grads) if tensor.requires_grad else None for tensor in inputs]
