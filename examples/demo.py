"""Builds the backward graph of a small transformer, and compares it with eager PyTorch."""

import time

import torch
from torch import Tensor, nn

import gradsmith


class Transformer(nn.Module):
    """A causal language model whose forward returns the next-token loss."""

    def __init__(
        self, vocab_size: int = 100, hidden_size: int = 32, layer_count: int = 2
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, hidden_size)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                hidden_size, 4, 4 * hidden_size, 0.0, "gelu", batch_first=True
            )
            for _ in range(layer_count)
        )
        self.head = nn.Linear(hidden_size, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(
            self.head(x).flatten(0, 1), tokens[:, 1:].flatten()
        )


def main() -> float:
    """Print a summary, and return the maximum absolute gradient error."""
    torch.manual_seed(0)
    model, tokens = Transformer(), torch.randint(100, (4, 17))
    build_backward = gradsmith.build_backward  # imports the makers before timing

    start_time = time.perf_counter()
    graphs = build_backward(model, (tokens,), strict=True)
    forward, backward = graphs.forward.graph, graphs.backward.graph
    build_seconds = time.perf_counter() - start_time

    parameters = list(model.parameters())
    actual_gradients = torch.autograd.grad(graphs.module()(tokens), parameters)
    expected_gradients = torch.autograd.grad(model(tokens), parameters)
    max_error = max(
        (actual - expected).abs().max().item()
        for actual, expected in zip(actual_gradients, expected_gradients, strict=True)
    )

    print("The backward graph begins:")
    print(
        *[line.partition(";")[0] for line in graphs.backward.code.splitlines()[4:10]],
        sep="\n",
    )
    print(
        f"Size: {len(forward.nodes)} forward nodes, {len(backward.nodes)} backward nodes"
    )
    print(f"Build time: {1000 * build_seconds:.0f} ms")
    print(f"Largest gradient error against eager: {max_error:.1e}")
    return max_error


if __name__ == "__main__":
    main()
