"""Exports one AdamW step of a small transformer, for runtimes that have no Python model.

python -m examples.export.export_step step.onnx   (then see train_onnx.py)
python -m examples.export.export_step step.pt2    (then see train.cpp)
"""

import sys
from pathlib import Path

import torch

import gradsmith
from examples.demo import Transformer


def make_tokens() -> torch.Tensor:
    """Return the batch that the other examples train on: rows that count upward."""
    return torch.arange(4 * 9).view(4, 9)


def build_step() -> gradsmith.TrainStep:
    torch.manual_seed(0)
    model = Transformer(layer_count=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return gradsmith.build_train_step(model, optimizer, (make_tokens(),), strict=True)


def main(path: Path) -> None:
    if path.suffix == ".onnx":
        build_step().export_onnx(path)
    else:
        torch._inductor.aoti_compile_and_package(
            build_step().export(), package_path=str(path)
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
