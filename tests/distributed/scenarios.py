"""The checks that each of two processes runs. The reference is the op on whole tensors."""

import functools
import itertools

import pytest
import torch
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradsmith.errors import UnsupportedError
from gradsmith.internals.version import torch_at_least
from tests.distributed import transformer
from tests.native.kernel_counters import count_kernels

#: The dimension of size 3 is sharded unevenly.
SHAPE = (3, 2, 4)
BUILT_IN_CASES = {
    "rms_norm": [SHAPE, (4,)],
    "layer_norm": [SHAPE, None, (4,)],
    "add_rms_norm": [SHAPE, (3, 1, 4), (4,)],
    "swiglu": [SHAPE, SHAPE],
    "bias_gelu": [SHAPE, (4,)],
    "round_ste": [SHAPE],
    "rotary_embedding": [SHAPE, (2, 4), (2, 4)],
    "cross_entropy": [SHAPE, torch.tensor([[0, 3], [-100, 1], [2, 2]])],
}
CUSTOM_CASES = {
    "row_distance": [SHAPE, (2, 4)],
    "center_columns": [SHAPE],
    "divide_by_batch_size": [SHAPE],
    "scale_and_square": [SHAPE, (4,)],
    "clipped_product": [SHAPE, (4,)],
    "saved_exp": [SHAPE],
}


def make_inputs(case):
    torch.manual_seed(0)
    return [
        torch.randn(value).double().requires_grad_() if type(value) is tuple else value
        for value in case
    ]


def make_dtensor(tensor, mesh, *placements):
    """Return a leaf with the values of `tensor`."""
    if tensor is None:
        return None
    if placements == (Partial(),):
        shard = tensor.detach() * (0.25, 0.75)[mesh.get_rank()]
        result = DTensor.from_local(shard, mesh, placements)
    else:
        result = distribute_tensor(
            tensor.detach(), mesh, placements, src_data_rank=None
        )
    return result.requires_grad_(tensor.requires_grad)


def gather(tensors):
    tensors = [tensors] if torch.is_tensor(tensors) else tensors
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]


def compute_derivatives(op, inputs, order=1):
    leaves = [
        tensor for tensor in inputs if tensor is not None and tensor.requires_grad
    ]
    results = [gather(op(*inputs))]
    for remaining in reversed(range(order)):
        loss = sum(value.sin().sum() for value in results[-1])
        grads = torch.autograd.grad(loss, leaves, create_graph=remaining > 0)
        results.append(gather(grads))
    return results


def check_placements(op, case, mesh):
    """Shard the first input in each way, and the others on their first or last dimension."""
    first, *others = inputs = make_inputs(case)
    expected = compute_derivatives(op, inputs)
    for placement, other_dim in itertools.product(
        [Shard(0), Shard(1), Shard(2), Replicate(), Partial()],
        [None, 0, -1] if others else [None],
    ):
        other_placement = Replicate() if other_dim is None else Shard(other_dim)
        dtensors = [
            make_dtensor(first, mesh, placement),
            *(make_dtensor(other, mesh, other_placement) for other in others),
        ]
        label = f"{op.__name__}, {placement}, {other_placement}: {{}}".format
        assert_close(compute_derivatives(op, dtensors), expected, msg=label)
        if other_dim != -1:
            with torch.no_grad():
                assert_close(gather(op(*dtensors)), expected[0], msg=label)


def check_first_use_in_inference_mode(ops, mesh):
    x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        output = ops.softcap(make_dtensor(x, mesh, Shard(1)), 2.0)
        assert output.placements == (Shard(1),)
        assert_close(output.full_tensor(), 2 * torch.tanh(x / 2))


def check_built_in_placements(ops, mesh):
    for name, case in BUILT_IN_CASES.items():
        check_placements(getattr(ops, name), case, mesh)


def check_row_wise_ops_do_not_communicate(ops, mesh):
    x, weight, target = make_inputs([SHAPE, (4,), BUILT_IN_CASES["cross_entropy"][1]])
    for dim, needs_grad in itertools.product([0, 1], [True, False]):
        dx, dtarget = (make_dtensor(tensor, mesh, Shard(dim)) for tensor in (x, target))
        dweight = make_dtensor(weight, mesh, Replicate())
        with CommDebugMode() as mode, torch.set_grad_enabled(needs_grad):
            outputs = [ops.rms_norm(dx, dweight), ops.cross_entropy(dx, dtarget)]
            if needs_grad:
                torch.autograd.backward(outputs, [out.detach() for out in outputs])
        assert mode.get_total_counts() == 0
        assert {output.placements for output in outputs} == {(Shard(dim),)}
        if needs_grad:
            assert dx.grad.placements == (Shard(dim),)
            assert dweight.grad.placements == (Partial(),)


def check_both_passes_run_fused_kernels(ops, mesh):
    x, weight = make_inputs([SHAPE, (4,)])
    inputs = make_dtensor(x, mesh, Shard(1)), make_dtensor(weight, mesh, Replicate())
    with count_kernels(ops) as counts:
        ops.rms_norm(*inputs).sum().backward()
        with torch.no_grad():
            ops.rms_norm(*inputs)
    assert counts.is_fused and counts.launches == 3


def check_second_order(ops, mesh):
    x, weight = inputs = make_inputs([SHAPE, (4,)])
    dtensors = make_dtensor(x, mesh, Shard(0)), make_dtensor(weight, mesh, Replicate())
    if not torch_at_least(2, 16):
        with pytest.raises(UnsupportedError, match="create_graph"):
            compute_derivatives(ops.rms_norm, dtensors, order=2)
        return
    assert_close(
        compute_derivatives(ops.rms_norm, dtensors, order=2),
        compute_derivatives(ops.rms_norm, inputs, order=2),
    )


def check_checkpoint_and_compile(ops, mesh):
    x, weight = inputs = make_inputs([(4, 2, 4), (4,)])
    dtensors = make_dtensor(x, mesh, Shard(0)), make_dtensor(weight, mesh, Replicate())
    for function in (
        functools.partial(checkpoint, ops.rms_norm, use_reentrant=False),
        torch.compile(ops.rms_norm, backend="aot_eager", fullgraph=True),
    ):
        assert_close(
            compute_derivatives(function, dtensors),
            compute_derivatives(ops.rms_norm, inputs),
        )


def check_two_dimensional_mesh(ops, mesh):
    mesh = init_device_mesh("cpu", (1, 2))
    x, bias = inputs = make_inputs([SHAPE, (4,)])
    for placements in (Shard(0), Shard(2)), (Shard(2), Shard(1)), (Shard(0), Shard(0)):
        dtensors = (
            make_dtensor(x, mesh, *placements),
            make_dtensor(bias, mesh, Replicate(), Replicate()),
        )
        assert ops.bias_gelu(*dtensors).placements == placements
        assert_close(
            compute_derivatives(ops.bias_gelu, dtensors),
            compute_derivatives(ops.bias_gelu, inputs),
        )


def check_plain_tensors(ops, mesh):
    x, scalar, vector = make_inputs([SHAPE, (), (4,)])
    dx = make_dtensor(x, mesh, Shard(0))
    assert_close(
        compute_derivatives(ops.swiglu, [dx, scalar]),
        compute_derivatives(ops.swiglu, [x, scalar]),
    )
    with pytest.raises(RuntimeError, match="mixed torch.Tensor and DTensor"):
        ops.swiglu(dx, vector)


def check_modified_input_raises(ops, mesh):
    x = make_dtensor(make_inputs([SHAPE])[0], mesh, Shard(0)) * 2
    output = ops.rms_norm(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        output.sum().backward()


def check_training(ops, mesh):
    expected = transformer.train_model(transformer.make_model(ops))
    assert len(expected) == 10 and expected[-1] < expected[0] / 2
    for kind in ("ddp", "fsdp", "tensor"):
        losses = transformer.train_in_parallel(kind, ops, mesh)
        assert_close(losses, expected, msg=f"{kind}: {{}}".format)


def check_custom_placements(ops, mesh):
    for name, case in CUSTOM_CASES.items():
        check_placements(getattr(ops, name), case, mesh)
    a, b = make_inputs([SHAPE, (4,)])
    inputs = make_dtensor(a, mesh, Shard(1)), make_dtensor(b, mesh, Replicate())
    assert ops.row_distance(*inputs).placements == (Shard(1),)


def check_modified_output_keeps_its_gradient(ops, mesh):
    (x,) = make_inputs([SHAPE])
    dx = make_dtensor(x, mesh, Shard(0))
    ops.saved_exp(dx).mul_(3).sum().backward()
    assert_close(dx.grad.full_tensor(), 3 * x.exp())


def check_attributes_that_change_shapes(ops, mesh):
    x = make_dtensor(torch.ones(SHAPE), mesh, Shard(0))
    assert [ops.total(x, keepdim).shape for keepdim in (True, False)] == [
        (1, 2, 4),
        (2, 4),
    ]


def check_tensor_lists(ops, mesh):
    inputs = make_inputs([SHAPE, (4,)])
    dtensors = [make_dtensor(tensor, mesh, Shard(0)) for tensor in inputs]
    expected = compute_derivatives(lambda *xs: [x * x for x in xs], inputs)
    assert_close(compute_derivatives(lambda *xs: ops.squares(xs), dtensors), expected)
    with torch.no_grad():
        assert_close(gather(ops.squares(dtensors)), expected[0])


def check_random_op_raises(ops, mesh):
    with pytest.raises(NotImplementedError, match="sharding strategy"):
        ops.add_noise(make_dtensor(torch.ones(SHAPE), mesh, Replicate()))


_BUILT_IN_CHECKS = [
    check_first_use_in_inference_mode,
    check_built_in_placements,
    check_row_wise_ops_do_not_communicate,
    check_second_order,
    check_checkpoint_and_compile,
    check_two_dimensional_mesh,
    check_plain_tensors,
    check_modified_input_raises,
    check_training,
]
#: The checks of each package.
CHECKS = {
    "gradsmith.ops": _BUILT_IN_CHECKS,
    "kernel_ops": [*_BUILT_IN_CHECKS, check_both_passes_run_fused_kernels],
    "sharded_custom_ops": [
        check_custom_placements,
        check_modified_output_keeps_its_gradient,
        check_attributes_that_change_shapes,
        check_tensor_lists,
        check_random_op_raises,
    ],
}
