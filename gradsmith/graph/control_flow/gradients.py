"""The gradients of `torch.cond` and `scan`, which are a cond and a scan again.

A backward body recomputes its forward body, and then runs the grad makers of its nodes.
As in PyTorch, an operand that the executed body does not use gets a gradient of zeros.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from gradsmith.graph.control_flow.recording import (
    copy_steps,
    extract_body,
    make_placeholder,
    make_slice_placeholder,
    record_cond,
    record_scan,
)
from gradsmith.graph.ir.control_flow import Body, ScanOperator
from gradsmith.graph.ir.node import Node, Step, Value
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.tracing.tape import Tape

type ValuePairs = Iterable[tuple[Value, Value]]
#: Takes steps, their cotangents and `wrt`, like `ReversePass.run`.
type RunReversePass = Callable[
    [Sequence[Step], ValuePairs, Sequence[Value]], list[Value | None]
]


class ControlFlowGradient:
    """Records the gradient of one node whose operator has bodies."""

    def __init__(
        self,
        tape: Tape,
        node: Node,
        incoming: Mapping[Value, Value],
        active_values: Container[Value],
        run_reverse_pass: RunReversePass,
    ) -> None:
        self.tape, self.node, self.run_reverse_pass = tape, node, run_reverse_pass
        self.active_values = active_values
        #: The gradient of each output that has one, by the index of the output.
        self.output_grads = {value.path[0]: grad for value, grad in incoming.items()}

    def record(self) -> ValuePairs:
        """Return each active operand of the node with its gradient."""
        op = self.node.op
        if isinstance(op, ScanOperator):
            return self._record_scan_gradient(op)
        return self._record_cond_gradient()

    def _record_cond_gradient(self) -> ValuePairs:
        tape, (predicate, *operands) = self.tape, self.node.args
        wrt_indices = self._find_active_indices(operands)
        grads = list(self.output_grads.values())
        branches = []
        for body in self.node.op.bodies:
            start = len(tape.steps)
            inputs = list(map(make_placeholder, body.inputs))
            tangents = list(map(make_placeholder, grads))
            cotangents = dict(zip(self.output_grads, tangents, strict=True))
            outputs = self._differentiate_body(body, inputs, cotangents, wrt_indices)
            branches.append(extract_body(tape, start, inputs + tangents, outputs))
        results = record_cond(
            tape, predicate, branches, operands + grads, tape.keeps_history
        )
        return zip([operands[index] for index in wrt_indices], results, strict=True)

    def _record_scan_gradient(self, op: ScanOperator) -> ValuePairs:
        """Scan in reverse, carrying the carries' gradients and the invariants' sums."""
        tape, operands, (body,) = self.tape, self.node.args, op.bodies
        carry_range, sequence_range, invariant_range = op.split_inputs(
            range(len(operands))
        )
        active_indices = self._find_active_indices(operands)
        carry_indices = [index for index in carry_range if body.inputs[index].active]
        summed_indices = [index for index in invariant_range if index in active_indices]
        sliced_indices = [index for index in sequence_range if index in active_indices]
        stacked_grads = {
            index: grad
            for index, grad in self.output_grads.items()
            if index >= op.carry_count
        }
        initial_carries = [
            self.output_grads.get(index) or self._record_zeros(operands[index])
            for index in carry_indices
        ] + [self._record_zeros(operands[index]) for index in summed_indices]
        _, sequences, invariants = op.split_inputs(operands)
        histories = self.node.outputs[-op.carry_count :]
        reversed_sequences = self._reverse_sequences(
            [*histories, *sequences, *stacked_grads.values()]
        )

        start = len(tape.steps)
        carries = [
            make_placeholder(value, value.layout.contiguous())
            for value in initial_carries
        ]
        for carry in carries:
            carry.active = tape.keeps_history
        carry_grads, sums = carries[: len(carry_indices)], carries[len(carry_indices) :]
        inputs = list(map(make_placeholder, body.inputs))
        slice_grads = list(map(make_slice_placeholder, stacked_grads.values()))
        cotangents = dict(
            zip(
                [*carry_indices, *stacked_grads], carry_grads + slice_grads, strict=True
            )
        )
        wrt_indices = carry_indices + summed_indices + sliced_indices
        outputs = self._differentiate_body(body, inputs, cotangents, wrt_indices)
        for index, total in enumerate(sums, len(carry_indices)):
            outputs[index] = tape.call(aten.add.Tensor, total, outputs[index])
        carry_inputs, slices, invariant_inputs = op.split_inputs(inputs)
        placeholders = carries + carry_inputs + slices + slice_grads + invariant_inputs
        results = record_scan(
            tape,
            extract_body(tape, start, placeholders, outputs),
            initial_carries,
            reversed_sequences,
            invariants,
            tape.keeps_history,
        )
        results[len(carries) :] = self._reverse_sequences(results[len(carries) :])
        return zip([operands[index] for index in wrt_indices], results, strict=True)

    def _find_active_indices(self, operands: Sequence[Value]) -> list[int]:
        return [i for i, value in enumerate(operands) if value in self.active_values]

    def _differentiate_body(
        self,
        body: Body,
        inputs: Sequence[Value],
        cotangents: Mapping[int, Value],
        wrt_indices: Sequence[int],
    ) -> list[Value]:
        """Record `body` on `inputs`, and return the gradients of those at `wrt_indices`.

        `cotangents` has the gradients of the body's outputs, by index.
        """
        tape, start, provenance = self.tape, len(self.tape.steps), self.tape.provenance
        values = dict(zip(body.inputs, inputs, strict=True))
        copy_steps(tape, body.steps, values)
        steps = tape.steps[start:]
        for step in steps:
            if type(step) is Node:
                step.has_effect = False  # the forward has run the assertions
        wrt = [inputs[index] for index in wrt_indices]
        pairs = [(values[body.outputs[i]], grad) for i, grad in cotangents.items()]
        grads = self.run_reverse_pass(steps, pairs, wrt)
        tape.provenance = provenance
        return [
            grad or self._record_zeros(value)
            for value, grad in zip(wrt, grads, strict=True)
        ]

    def _record_zeros(self, reference: Value) -> Value:
        shape, _, dtype, device, _ = reference.layout
        zeros: Value = self.tape.call(
            aten.full.default, list(shape), 0, dtype=dtype, device=device
        )
        return zeros

    def _reverse_sequences(self, sequences: Sequence[Value]) -> list[Value]:
        return [self.tape.call(aten.flip.default, value, [0]) for value in sequences]
