"""Two processes over gloo follow the losses of one process, under DDP and FSDP2."""

import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradsmith import build_backward

WORLD_SIZE, WIDTH = 2, 272  # each weight is a group of gradients


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        x = checkpoint(self.blocks[0], self.stem(x), use_reentrant=False)
        for block in self.blocks[1:]:
            x = block(x)
        return self.head(x)


def build_module(model, width=4):
    return build_backward(model, (torch.randn(4, width),), strict=True).module()


def shard_modules(*modules, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (WORLD_SIZE,))
    return [fully_shard(module, mesh=mesh, **options) for module in modules][-1]


def wrap_in_ddp(model):
    return nn.parallel.DistributedDataParallel(build_module(model), bucket_cap_mb=0.2)


def wrap_in_ddp_with_bucket_views(model):
    return nn.parallel.DistributedDataParallel(
        build_module(model), gradient_as_bucket_view=True, find_unused_parameters=True
    )


def shard_root_before_build(model):
    return build_module(shard_modules(model, reshard_after_forward=True))


def shard_layers_before_build(model):
    return build_module(shard_modules(*model.blocks, model))


def shard_layers_after_build(model):
    module = build_module(model)
    return shard_modules(*module.blocks, module)


def shard_built_layers(model):
    model.blocks = nn.ModuleList(build_module(block, WIDTH) for block in model.blocks)
    return shard_modules(*model.blocks, model)


SCENARIOS = (
    wrap_in_ddp,
    wrap_in_ddp_with_bucket_views,
    shard_root_before_build,
    shard_layers_before_build,
    shard_layers_after_build,
    shard_built_layers,
)


def train_model(wrap, rows):
    """Return the loss of each micro-batch on `rows`, and that of a final evaluation."""
    torch.manual_seed(0)
    model, batches = Regressor(), torch.randn(3, 2, 4 * WORLD_SIZE, 4)[:, :, rows]
    module = wrap(model)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.002)
    losses = []
    for micro_batches in batches:
        for x in micro_batches:
            loss = (module(x) - x[:, :1]).square().mean()
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        losses.append(module.eval()(batches[0, 0]).square().mean())
    return torch.stack(losses)


def run_worker(rank, output_directory):
    store = dist.FileStore(str(output_directory / "store"), WORLD_SIZE)
    dist.init_process_group(
        "gloo",
        store=store,
        rank=rank,
        world_size=WORLD_SIZE,
        timeout=timedelta(minutes=3),
    )
    rows = slice(4 * rank, 4 * rank + 4)
    losses = {wrap.__name__: train_model(wrap, rows) for wrap in SCENARIOS}
    torch.save(losses, output_directory / f"losses{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def losses_by_rank(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("distributed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
        torch.multiprocessing.spawn(run_worker, (output_directory,), WORLD_SIZE)
    return [torch.load(output_directory / f"losses{i}.pt") for i in range(WORLD_SIZE)]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", SCENARIOS)
def test_losses_match_one_process(losses_by_rank, wrap):
    actual = sum(losses[wrap.__name__] for losses in losses_by_rank) / WORLD_SIZE
    assert_close(actual, train_model(lambda model: model, slice(None)))
