"""Attributes and contexts that tracing cannot represent raise `UnsupportedError`."""

import pytest
import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode

from gradsmith import build_backward, internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.tracing.allowlist import block_unlisted_attributes
from tests.graph.autodiff.functions import make_function
from tests.support.compare import make_sample


class PassThroughMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def call_in_context(context, x):
    with context:
        return x.sin()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.data_ptr(), "Tensor.data_ptr"),
        (lambda x: x.untyped_storage(), "Tensor.untyped_storage"),
        (lambda x: setattr(x, "grad_dtype", torch.float32), "grad_dtype"),
        (lambda x: x.sin().grad_fn.next_functions, "grad_fn.next_functions"),
        (make_function(lambda ctx, x: ctx.metadata, print).apply, "ctx.metadata"),
        (lambda x: call_in_context(PassThroughMode(), x), "a dispatch mode"),
        (
            lambda x: call_in_context(
                torch.autograd.graph.node_creation_hook(print), x
            ),
            "node_creation_hook",
        ),
        (
            lambda x: call_in_context(
                torch.autograd.graph.saved_tensors_hooks(abs, abs), x
            ),
            "saved-tensor hooks",
        ),
    ],
)
def test_unsupported_feature_raises_with_source_location(model, message):
    with pytest.raises(UnsupportedError, match=f"test_allowlist.py.*{message}"):
        build_backward(model, make_sample(3))


def test_every_attribute_is_classified_once():
    names = internals.tensor_attributes
    node = make_sample(1).exp().grad_fn
    saved = {name for name in dir(node) if name.startswith(("_saved_", "_raw_saved_"))}
    for original, categories in (
        (
            torch.Tensor,
            [names.RECORDED, names.METADATA, names.READ_ONLY, names.UNSUPPORTED],
        ),
        (BackwardCFunction, [names.CONTEXT, names.UNSUPPORTED_CONTEXT]),
        (node, [names.NODE_METADATA, names.UNSUPPORTED_NODE, saved]),
    ):
        classified = [name for category in categories for name in category]
        assert len(classified) == len(set(classified))
        assert set(dir(original)) - set(classified) - names.PYTHON_OBJECT == set()


def test_unclassified_attribute_raises():
    original = type("Original", (), {"allowed": 1, "added_later": 2})
    proxy_class = type("Proxy", (original,), {})
    block_unlisted_attributes(proxy_class, original, {"allowed"}, "Original")
    assert proxy_class().allowed == 1
    with pytest.raises(UnsupportedError, match="Original.added_later"):
        _ = proxy_class().added_later
