import torch

from gradsmith.eager import Controller
from gradsmith.eager.controller import is_on_skip_list, should_use_composite


def test_has_grad_reports_grad_mode():
    assert Controller.has_grad()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not Controller.has_grad()


def test_unique_name_does_not_repeat():
    assert Controller.unique_name("a") != Controller.unique_name("a")


def test_nested_mode_restores_outer_skip_list():
    with Controller.composite(skip=[torch.ops.aten.sum.default]):
        with Controller.composite(False, skip="mm"):
            assert is_on_skip_list("aten::mm") and not is_on_skip_list("aten::sum")
            assert not should_use_composite("aten::tanh")
        assert should_use_composite("aten::mm")
        assert not should_use_composite("aten::sum.dim_IntList")
    assert not is_on_skip_list("aten::sum") and not should_use_composite("aten::mm")
