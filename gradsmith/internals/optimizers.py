"""The hooks and bookkeeping attributes of `torch.optim.Optimizer`."""

from typing import Any

from torch.optim import optimizer as optimizer_module

#: The attributes that hold the hooks of an optimizer's `step`.
STEP_HOOK_TABLES = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
_BASE_ATTRIBUTES = "defaults", "state", "param_groups", "step", "_opt_called"


def get_custom_attributes(optimizer: Any) -> dict[str, Any]:
    """Return the attributes of `optimizer` that its base class and schedulers do not own."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _BASE_ATTRIBUTES
        and not (name.startswith("_optimizer_") and name.endswith("_hooks"))
    }


def is_step_replaced(optimizer: Any) -> bool:
    """Return whether anything but a scheduler assigned `optimizer.step`."""
    step = vars(optimizer).get("step")
    return step is not None and not (
        hasattr(step, "_wrapped_by_lr_sched")
        and step.__wrapped__ is type(optimizer).step
    )


def has_gradient_hooks(parameter: Any) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_step_pre_hooks(optimizer: Any) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer_module._global_optimizer_pre_hooks
    )


def report_step(optimizer: Any) -> None:
    """Do what follows `optimizer.step()`: tell its scheduler, and run its post-hooks."""
    optimizer._opt_called = True
    for hook in (
        *optimizer._optimizer_step_post_hooks.values(),
        *optimizer_module._global_optimizer_post_hooks.values(),
    ):
        hook(optimizer, (optimizer,), {})
