"""Trains in ONNX Runtime, with no torch: python train_onnx.py step.onnx"""

import sys
from pathlib import Path

import numpy
import onnxruntime


def main(path: Path) -> None:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    output_names = [output.name for output in session.get_outputs()]
    inputs = dict(numpy.load(path.with_suffix(".npz")))
    inputs["tokens"] = numpy.arange(4 * 9).reshape(4, 9)
    for _ in range(20):
        outputs = dict(zip(output_names, session.run(None, inputs), strict=True))
        print(outputs.pop("loss"))
        inputs |= {name.removesuffix(".updated"): x for name, x in outputs.items()}
    assert "torch" not in sys.modules


if __name__ == "__main__":
    main(Path(sys.argv[1]))
