"""A small transformer of built-in ops, and its training under each kind of parallelism."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

STEP_COUNT = 10
BATCH, LENGTH, WIDTH, HEAD_WIDTH, CLASSES = 4, 6, 16, 4, 12


class Norm(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.function, self.weight = ops.rms_norm, nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return self.function(x, self.weight)


class Transformer(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.attention_norm, self.mlp_norm = Norm(ops), Norm(ops)
        for name in ("query", "key", "value", "projection", "gate", "up", "down"):
            self.add_module(name, nn.Linear(WIDTH, WIDTH, bias=False))
        self.final_norm, self.head = Norm(ops), nn.Linear(WIDTH, CLASSES)

    def compute_attention(self, x):
        """Under tensor parallelism, this runs on the plain tensors of the local heads."""
        angles = torch.arange(LENGTH * HEAD_WIDTH).view(LENGTH, -1).double()
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query = self.ops.rotary_embedding(query, angles.cos(), angles.sin())
        key = self.ops.rotary_embedding(key, angles.cos(), angles.sin())
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        weights = self.ops.scaled_masked_softmax(query @ key.mT, mask, 0.5)
        return self.projection((weights @ value).transpose(1, 2).flatten(2))

    def forward(self, tokens, targets):
        x = self.embedding(tokens)
        x = x + self.compute_attention(self.attention_norm(x))
        hidden = self.mlp_norm(x)
        x = x + self.down(self.ops.swiglu(self.gate(hidden), self.up(hidden)))
        logits = self.ops.softcap(self.head(self.final_norm(x)))
        return self.ops.cross_entropy(logits, targets).mean()


def make_model(ops):
    torch.manual_seed(0)
    return Transformer(ops).double()


def apply_tensor_parallelism(model, mesh):
    sequence = {"output_layouts": Shard(1), "use_local_output": False}
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), **sequence),
        **{name: RowwiseParallel(**sequence) for name in ("projection", "down")},
    }
    for name in ("attention_norm", "mlp_norm", "final_norm"):
        plan[name] = SequenceParallel()
    for name in ("query", "key", "value"):
        plan[name] = ColwiseParallel(input_layouts=Shard(1))
    for name in ("gate", "up", "head"):
        plan[name] = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    parallelize_module(model, mesh, plan)
    return model


def train_model(model, prepare_batch=lambda tokens, targets: (tokens, targets)):
    """Return the loss of each step, averaged over the processes."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    generator, losses = torch.Generator().manual_seed(1), []
    for _ in range(STEP_COUNT):
        tokens = torch.randint(CLASSES, (BATCH, LENGTH), generator=generator)
        loss = model(*prepare_batch(tokens, (tokens + 1) % CLASSES))
        loss = loss.full_tensor() if isinstance(loss, DTensor) else loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    total = torch.stack(losses)
    dist.all_reduce(total)
    return total / dist.get_world_size()


def train_in_parallel(kind, ops, mesh):
    model = make_model(ops)
    if kind == "tensor":
        return train_model(
            apply_tensor_parallelism(model, mesh),
            lambda tokens, targets: (tokens, DTensor.from_local(targets, mesh)),
        )
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=mesh)
    return train_model(
        model, lambda *batch: [t.chunk(mesh.size())[mesh.get_rank()] for t in batch]
    )
