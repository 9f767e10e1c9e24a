"""A model that asks whether its input is a view gets eager's answer, or an error."""

import pytest
from torch.testing import assert_close

from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from tests.support.compare import make_sample


def scale_by_base(x):
    return x * 2 if x._base is None else x * x._base.sum()


def scale_by_base_of_slice(x):
    return x[1:]._base * 2


def scale_views(x):
    return x * (3 if x._is_view() else 2)


@pytest.mark.parametrize("model", [scale_by_base, scale_by_base_of_slice])
def test_base_of_view_input_raises(model):
    x, view = make_sample(3), make_sample(5)[:3]
    with pytest.raises(UnsupportedError, match="`_base` of an input"):
        build_backward(model, view)
    module = build_backward(model, x).module()
    assert_close(module(x), model(x))
    with pytest.raises(UnsupportedError, match="`_base` of an input"):
        module(view)


def test_is_view_follows_each_input():
    x, view = make_sample(3), make_sample(5)[:3]
    module = build_backward(scale_views, x).module()
    for tensor in (x, view, x):
        assert_close(module(tensor), scale_views(tensor))
