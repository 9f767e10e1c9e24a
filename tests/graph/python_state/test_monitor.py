"""A model that can tell a traced tensor from a real one raises, and never diverges."""

import pytest
import torch
from torch.testing import assert_close

from gradsmith import build_backward
from gradsmith.errors import UnsupportedError


def compare_class(x):
    return x * (2 if type(x) is torch.Tensor else 3)


def catch_item_error(x):
    try:
        scale = x.sum().item()
    except Exception:
        scale = 1.0
    return x * scale


def catch_branch_error(x):
    try:
        return x * 2 if x.nonzero().shape[0] > 1 else x
    except RuntimeError:
        return x * 3


def return_text(x):
    return x * 2, f"input: {x.detach()}"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (compare_class, "use isinstance"),
        (catch_item_error, "caught this error"),
        (catch_branch_error, "caught this error"),
        (return_text, "the text of a tensor"),
    ],
)
def test_observable_difference_from_eager_raises(model, message):
    with pytest.raises(UnsupportedError, match=message):
        build_backward(model, (torch.ones(3, requires_grad=True),))


def test_other_class_comparisons_and_handlers_run():
    def model(x):
        try:
            x.view(2, 2)
        except RuntimeError:
            x = x.sin()
        return x[0] if type(x) is tuple else x * 2

    x = torch.arange(3.0, requires_grad=True)
    assert_close(build_backward(model, (x,)).module()(x), model(x))
