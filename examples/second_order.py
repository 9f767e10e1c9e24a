"""Trains a physics-informed network, whose loss contains second derivatives.

The network learns u with u'' = -pi^2 sin(pi x) and u(-1) = u(1) = 0, so u = sin(pi x).
"""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

import gradsmith


class PoissonLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.u = nn.Sequential(
            nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        u = self.u(x)
        # During build_backward, these two calls also run the generated makers.
        (du_dx,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (d2u_dx2,) = torch.autograd.grad(du_dx.sum(), x, create_graph=True)
        residual = d2u_dx2 + math.pi**2 * torch.sin(math.pi * x)
        return residual.square().mean() + 10 * (u[0].square() + u[-1].square()).sum()


def train_model(
    compute_loss: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor, steps: int
) -> Tensor:
    """Minimize `compute_loss(x)` over `model`'s parameters. Return each step's loss."""
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = compute_loss(x)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main(steps: int = 300) -> tuple[Tensor, Tensor]:
    """Return the losses from training with the built graphs and with eager PyTorch."""
    torch.manual_seed(0)
    model = PoissonLoss().double()
    eager_model = copy.deepcopy(model)
    x = torch.linspace(-1, 1, 64, dtype=torch.float64)[:, None]

    graphs = gradsmith.build_backward(model, (x,), strict=True)
    graph_losses = train_model(graphs.module(), model, x, steps)
    eager_losses = train_model(eager_model, eager_model, x, steps)

    print("step   gradsmith       eager")
    for step in (*range(0, steps, max(steps // 6, 1)), steps - 1):
        print(f"{step:4}{graph_losses[step]:12.6f}{eager_losses[step]:12.6f}")
    max_error = (model.u(x) - torch.sin(math.pi * x)).abs().max().item()
    print(f"Largest distance from the solution: {max_error:.1e}")
    return graph_losses, eager_losses


if __name__ == "__main__":
    main()
