import torch

from benchmarks.support.packages import make_package

SPECS = """
- op: scaled
  args: (Tensor x)
  composite: out = x * 2
  backward: scaled_grad

- backward_op: scaled_grad
  composite: scaled_rule(out_grad, x_grad)
"""


def test_rule_body_runs_on_every_backward(tmp_path):
    package, x = make_package(tmp_path, "stateful_ops", SPECS), torch.ones(())
    package.rules.scaled_rule.define(lambda out_grad, *_: out_grad * step)
    for step in range(32):
        assert torch.autograd.grad(package.scaled(x.requires_grad_()), x)[0] == step
