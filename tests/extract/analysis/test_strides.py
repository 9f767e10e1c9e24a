"""Stride restoration, compared with the strides of generated tensors."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from gradsmith.extract.analysis.strides import insert_stride_restoration
from gradsmith.extract.format.program import Program
from gradsmith.extract.format.tensor_meta import TensorMeta
from tests.extract.helpers import PROPERTY_SETTINGS, run_program


@PROPERTY_SETTINGS
@given(
    st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1, max_size=4),
    st.randoms(),
)
def test_strides_are_restored_without_copying_a_matching_input(dims, random):
    order = random.sample(range(len(dims)), len(dims))
    base = torch.rand([1 if is_broadcast else size for size, is_broadcast in dims])
    tensor = base.expand([size for size, _ in dims]).permute(order)
    meta = TensorMeta("x", tuple(tensor.shape), "torch.float32", tensor.stride())
    program = insert_stride_restoration(Program(["x"], [], ["x"], {"x": meta}), True)
    (restored,) = run_program(program, tensor.contiguous())
    assert torch.equal(restored, tensor)
    for size, actual_stride, expected_stride in zip(
        tensor.shape, restored.stride(), tensor.stride(), strict=True
    ):
        assert size == 1 or actual_stride == expected_stride
    assert run_program(program, tensor)[0].data_ptr() == tensor.data_ptr()
