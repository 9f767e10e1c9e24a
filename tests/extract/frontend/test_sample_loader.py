"""Loading original and extracted samples as modules."""

import gradsmith
from gradsmith.extract import load_sample
from tests.extract.helpers import (
    LINEAR_BODY,
    extract_training_graphs,
)


def test_load_sample_returns_a_module_and_meta_inputs(tmp_path):
    _, backward = extract_training_graphs(tmp_path, LINEAR_BODY)
    original = load_sample(tmp_path / "model")
    assert original.signature is None and all(x.is_meta for x in original.args)
    signature = gradsmith.build_backward(original.module, original.args).signature
    assert [slot.target for slot in signature.backward_outputs] == ["x", "w"]
    extracted_sample = load_sample(backward.directory)
    assert extracted_sample.signature == backward.signature
    assert [x.shape for x in extracted_sample.module(*extracted_sample.args)] == [
        (2, 3),
        (4, 3),
    ]
