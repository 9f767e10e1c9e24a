"""Each way in which PyTorch differentiates, batches or compiles a `function(x, w)`."""

import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


def make_loss(function):
    """Return a function that sums the result of `function` with non-uniform weights."""

    def compute_loss(x, w):
        weights = torch.linspace(0.5, 2, x.shape[-1], dtype=x.dtype, device=x.device)
        return (function(x, w) * weights).sum()

    return compute_loss


def wrap_in_checkpoint(function):
    return lambda x, w: checkpoint(function, x, w, use_reentrant=False)


def export_function(function, x, w, strict=False):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return function(x, w)

    return torch.export.export(Model(), (x, w), strict=strict)


def compile_function(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def run_backward(function, x, w):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    make_loss(function)(x, w).backward()
    return x.grad, w.grad


def run_backward_without_optional(function, x, w):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(make_loss(function)(x, None), x)


def run_double_backward(function, x, w):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    loss = make_loss(function)(x, w)
    x_grad, _ = torch.autograd.grad(loss, (x, w), create_graph=True)
    return torch.autograd.grad(x_grad.square().sum(), (x, w))


def run_jvp(function, x, w):
    return func.jvp(function, (x, w), (x.cos(), w.sin()))[1]


def run_forward_ad(function, x, w):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        return forward_ad.unpack_dual(function(dual, w)).tangent


def run_backward_over_forward_ad(function, x, w):
    x = x.clone().requires_grad_()
    tangent = run_forward_ad(function, x, w)
    return tangent, *torch.autograd.grad(tangent.sum(), x)


def run_forward_ad_over_backward(function, x, w):
    x = x.clone().requires_grad_()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.detach().cos())
        (x_grad,) = torch.autograd.grad(make_loss(function)(dual, w), dual)
        return forward_ad.unpack_dual(x_grad).tangent


def run_grad(function, x, w):
    return func.grad(make_loss(function), argnums=(0, 1))(x, w)


def run_vmap(function, x, w):
    w_batch = torch.stack([w, w * 2, w + 1], dim=1)
    return (
        func.vmap(function, (0, None))(x, w),
        func.vmap(function, (None, 1))(x, w_batch),
    )


def run_vmap_grad(function, x, w):
    return func.vmap(func.grad(make_loss(function), argnums=(0, 1)), (0, None))(x, w)


def run_grad_vmap(function, x, w):
    return run_grad(func.vmap(function, (0, None)), x, w)


def run_grad_grad(function, x, w):
    return run_grad(lambda x, w: run_grad(function, x, w)[0], x, w)


def run_hessian(function, x, w):
    return func.hessian(make_loss(function))(x, w)


def run_grad_jvp(function, x, w):
    return run_grad(lambda x, w: run_jvp(function, x, w), x, w)


def run_jvp_jvp(function, x, w):
    return run_jvp(lambda x, w: run_jvp(function, x, w), x, w)


def run_autocast(function, x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        return run_backward(function, x.float(), w.float())


def run_checkpoint(function, x, w):
    return run_backward(wrap_in_checkpoint(function), x, w)


def run_export(function, x, w):
    return run_backward(export_function(function, x, w).module(), x, w)


def run_strict_export(function, x, w):
    return run_backward(export_function(function, x, w, strict=True).module(), x, w)


def run_decomposed_export(function, x, w):
    program = export_function(function, x, w).run_decompositions()
    return run_backward(program.module(), x, w)


def run_exported_jvp(function, x, w):
    return run_jvp(export_function(function, x, w).module(), x, w)


def run_compiled_op(function, x, w):
    return run_backward(compile_function(function), x, w)


def run_compiled_checkpoint(function, x, w):
    return run_backward(compile_function(wrap_in_checkpoint(function)), x, w)


def run_compiled_grad(function, x, w):
    return compile_function(lambda x, w: run_grad(function, x, w))(x, w)


def run_compiled_jvp(function, x, w):
    return compile_function(lambda x, w: run_jvp(function, x, w))(x, w)


def run_compiled_vmap_grad(function, x, w):
    return compile_function(lambda x, w: run_vmap_grad(function, x, w))(x, w)


def run_compiled_autograd(function, x, w):
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        return run_backward(function, x, w)


#: Maps each transform that is linear in the gradient rule to its eager equivalent.
FIRST_ORDER_TRANSFORMS = {
    run_backward: run_backward,
    run_backward_without_optional: run_backward_without_optional,
    run_jvp: run_jvp,
    run_forward_ad: run_forward_ad,
    run_grad: run_grad,
    run_vmap_grad: run_vmap_grad,
    run_grad_vmap: run_grad_vmap,
    run_autocast: run_autocast,
    run_checkpoint: run_backward,
    run_export: run_backward,
    run_strict_export: run_backward,
    run_decomposed_export: run_backward,
    run_compiled_op: run_backward,
    run_compiled_checkpoint: run_backward,
    run_compiled_autograd: run_backward,
    run_exported_jvp: run_jvp,
    run_compiled_jvp: run_jvp,
    run_compiled_grad: run_grad,
    run_compiled_vmap_grad: run_vmap_grad,
}
_OTHER_TRANSFORMS = (
    run_vmap,
    run_double_backward,
    run_backward_over_forward_ad,
    run_grad_grad,
    run_hessian,
    run_forward_ad_over_backward,
    run_grad_jvp,
    run_jvp_jvp,
)
#: Maps every transform to its eager equivalent.
TRANSFORMS = FIRST_ORDER_TRANSFORMS | {
    transform: transform for transform in _OTHER_TRANSFORMS
}
