"""The graphs, metadata and signatures that are extracted from a sample."""

import hashlib
import math

import pytest
import torch

from gradsmith.extract import extract
from gradsmith.extract.worker import pipeline
from tests.extract.helpers import (
    LINEAR_BODY,
    extract_training_graphs,
    get_outcomes,
    load_training_graphs,
    make_integer_meta,
    run_extraction,
    snapshot_directory,
    write_sample,
)

BATCH_NORM_BODY = """
    y = torch.nn.functional.batch_norm(x, mean, var, w, None, False, 0.1, 1e-5)
    return (torch.nn.functional.dropout(y, 0.5, False, False),)
"""
BATCH_NORM_STATE = {"mean": [3], "var": {"shape": [3], "mean": 0.5}, "w": [3]}


def test_constants_are_written_with_all_values(tmp_path):
    body = (
        "return (x * torch.tensor([float('-inf')] + [n / 7 for n in range(99)]).exp(),)"
    )
    forward, _ = extract_training_graphs(tmp_path, body, x=[100])
    expected = torch.tensor([-math.inf] + [n / 7 for n in range(99)]).exp()
    assert torch.equal(forward.run(x=torch.ones(100))[0], expected)
    assert len(forward.get_targets("inputs", "constant")) == 1


def test_stride_dependent_backward_accepts_contiguous_inputs(tmp_path):
    body = "return (x.view(2, 3, 4).permute(1, 2, 0).exp().sum(),)"
    _, backward = extract_training_graphs(tmp_path, body, x=[24])
    assert backward.metas["exp"].stride == [4, 1, 12]
    saved = torch.rand(3, 4, 2)
    (gradient,) = backward.run(exp=saved, tangent_0=torch.tensor(1.0))
    assert torch.equal(gradient, saved.permute(2, 0, 1).flatten())


def test_gradients_depend_on_dtype_and_use_not_on_name(tmp_path):
    body = """
        y = torch.nn.functional.batch_norm(mask * indices, first, second)
        return (y + running_mean[count], unread > 0)
    """
    names = {"mask": [2, 3], "indices": [3], "running_mean": [5, 3], "unread": [1]}
    state = {"first": [3], "second": [3], "count": make_integer_meta([2], data=[0, 4])}
    _, backward = extract_training_graphs(tmp_path, body, **names, **state)
    assert backward.get_targets("outputs", "gradient") == [
        "mask",
        "indices",
        "running_mean",
    ]
    assert backward.signature["without_gradient"] == ["unread", *state]


@pytest.mark.parametrize("training", [False, True])
def test_training_switches_dropout_and_batch_norm(tmp_path, training):
    forward, backward = extract_training_graphs(
        tmp_path, BATCH_NORM_BODY, {"training": training}, x=[50, 3], **BATCH_NORM_STATE
    )
    behaviour = "training" if training else "inference"
    assert (
        forward.signature["behaviour"] == backward.signature["behaviour"] == behaviour
    )
    assert forward.get_targets("outputs", "mutation") == ["mean", "var"] * training
    assert bool((forward.run()[2 * training] == 0).any()) == training


def test_batch_norm_with_one_value_per_channel_stays_in_inference(tmp_path):
    forward, _ = extract_training_graphs(
        tmp_path, BATCH_NORM_BODY, {"training": True}, x=[1, 3], **BATCH_NORM_STATE
    )
    assert forward.signature["norms_left_in_inference"] == 1


def test_batch_norm_trains_with_eps_rounded_to_zero(tmp_path):
    body = "return (torch.nn.functional.batch_norm(x, None, None, training=True, eps=e.item()),)"
    forward, _ = extract_training_graphs(
        tmp_path, body, x=[8, 3], e={"shape": [], "std": 0.0}
    )
    assert forward.signature["fixed"] == {"e": 0.0}


def test_signature_connects_forward_outputs_to_backward_inputs(tmp_path):
    body = "return (x.argmax(), (x * b).exp(), a * a)"
    forward, backward = extract_training_graphs(tmp_path, body, x=[3], a=[3], b=[3])
    inputs = forward.make_inputs()
    results = zip(forward.signature["outputs"], forward.run(**inputs), strict=True)
    saved = {slot["name"]: x for slot, x in results if slot["kind"] == "saved"}
    assert backward.get_targets("inputs", "tangent") == [1, 2]
    gradients = backward.module(
        **saved, tangent_1=torch.ones(3), tangent_2=torch.ones(3)
    )
    gradients_by_name = dict(
        zip(backward.get_targets("outputs", "gradient"), gradients, strict=True)
    )
    x, a, b = inputs.values()
    expected = {"x": b * (x * b).exp(), "a": 2 * a, "b": x * (x * b).exp()}
    torch.testing.assert_close(gradients_by_name, expected)
    source_locations = {
        slot["target"]: slot.get("made_at") for slot in backward.signature["inputs"]
    }
    assert (source_locations["exp"], source_locations["x"]) == ("model.py:7", None)


def test_saved_values_have_inferred_bounds(tmp_path):
    body = """
        y = torch.nn.functional.batch_norm(x, mean, var, w)
        y = torch.nn.functional.max_pool2d(y, 2)
        z = torch.nn.functional.embedding(ids.ne(1).cumsum(0) + 2, table)
        return (y, torch.nn.functional.layer_norm(z, (4,)), (x * x).sum(0).sqrt())
    """
    ids = make_integer_meta([70], min_val=0, max_val=500)
    _, backward = extract_training_graphs(
        tmp_path, body, x=[2, 3, 4, 6], **BATCH_NORM_STATE, ids=ids, table=[73, 4]
    )
    bounds = {
        name: (getattr(meta, "min_val", None), getattr(meta, "max_val", None))
        for name, meta in backward.metas.items()
    }
    assert bounds["var"] == bounds["sqrt"] == bounds["native_layer_norm_2"] == (0, None)
    assert bounds["max_pool2d_with_indices_1"] == (0, 23)
    assert bounds["add"] == (2, 72)


def test_scalar_reads_are_traced_or_specialized(tmp_path):
    body = """
        filled = torch.full((4,), torch.ops.aten._local_scalar_dense(step[1]))
        return (x * filled + eps.item() * size,)
    """
    eps = {"shape": [], "dtype": "torch.float64", "data": [0.25]}
    size = make_integer_meta([], data=[4], annotation="SymInt")
    forward, _ = extract_training_graphs(
        tmp_path, body, x=[4], step=[2], eps=eps, size=size
    )
    assert forward.signature["fixed"] == {"eps": 0.25, "size": 4}
    result = forward.run(x=torch.ones(4), step=torch.tensor([1.0, 6.0]))[0]
    assert result.tolist() == [7.0] * 4


def test_data_dependent_sizes_are_supported(tmp_path):
    body = "rows = x[x[:, 0] > 0]\nreturn (torch.cat([rows, x]).exp().sum(0),)"
    forward, backward = extract_training_graphs(tmp_path, body, x=[6, 2])
    assert forward.run(x=-torch.ones(6, 2))[0].tolist() == pytest.approx(
        [6 / math.e] * 2
    )
    assert backward.run()[0].shape == (6, 2)


def test_assertion_on_a_data_dependent_integer_is_kept(tmp_path):
    body = """
        fits = (x > 0).sum().item() <= 2
        torch.ops.aten._assert_scalar.default(fits, "too many positive elements")
        return (x * x,)
    """
    forward, _ = extract_training_graphs(tmp_path, body, x=[3])
    assert forward.run(x=torch.tensor([2.0, -1.0, 0.0]))[0].tolist() == [4, 1, 0]
    with pytest.raises(RuntimeError, match="<= 2"):
        forward.run(x=torch.ones(3))


def test_data_dependent_float_read_fails_the_sample(tmp_path):
    source = write_sample(tmp_path / "model", "return (x * w.sum().item(),)")
    (failure,) = extract(source, tmp_path / "out", jobs=0).failures
    assert "model.py:7" in failure["message"] and "item()" in failure["message"]


def test_item_of_a_mutated_input_is_not_specialized(tmp_path):
    body = "n.add_(1)\nreturn (x * torch.full((2,), n.item()),)"
    forward, _ = extract_training_graphs(
        tmp_path, body, x=[2], n={"shape": [], "data": [3.0]}
    )
    assert forward.run(x=torch.ones(2))[1].tolist() == [4, 4]


def test_no_gradient_outcome_is_recorded_and_resumed(tmp_path, monkeypatch):
    write_sample(tmp_path / "in/flat", "return (x.argmax() + (w > 0).sum(),)")
    write_sample(tmp_path / "in/good")
    report = run_extraction(tmp_path / "in", tmp_path / "out")
    assert get_outcomes(report) == {"flat": "no gradient", "good": "extracted"}
    before = snapshot_directory(tmp_path / "out")
    assert not [path for path in before if "flat" in path]
    monkeypatch.setattr(pipeline, "run_job", None)
    assert run_extraction(tmp_path / "in", tmp_path / "out").resumed == 2
    assert snapshot_directory(tmp_path / "out") == before


def test_graphs_have_hashes_and_duplicates_are_marked(tmp_path):
    write_sample(tmp_path / "in/a")
    write_sample(tmp_path / "in/b", x={"shape": [2, 3], "std": 1.0}, w=[4, 3])
    write_sample(tmp_path / "in/c", x=[5, 3], w=[4, 3])
    entries = run_extraction(tmp_path / "in", tmp_path / "out").sections["models"]
    assert [entry.get("duplicate_of") for entry in entries] == [None, "a", None]
    for graph in load_training_graphs(tmp_path / "out", entries[0]):
        expected = hashlib.sha256(graph.code.encode()).hexdigest()
        assert (graph.directory / "graph_hash.txt").read_text() == expected
        assert "gradsmith" not in graph.code


@pytest.mark.parametrize(
    ("old_text", "new_text", "verify", "message"),
    [
        (
            b"(tangent_0,",
            b"(torch.ops.aten.mul.Tensor(tangent_0, 1.001),",
            True,
            "eager",
        ),
        (b"shape = [4, 3]", b"shape = [4, 7]", False, "train_"),
    ],
)
def test_incorrect_rendered_files_fail_the_sample(
    tmp_path, monkeypatch, old_text, new_text, verify, message
):
    render_files = pipeline.render_sample_files

    def render_corrupt_files(*args):
        return {
            name: text.replace(old_text, new_text)
            for name, text in render_files(*args).items()
        }

    monkeypatch.setattr(pipeline, "render_sample_files", render_corrupt_files)
    report = extract(
        write_sample(tmp_path / "m"), tmp_path / "out", jobs=0, verify=verify
    )
    assert message in report.failures[0]["message"]
    assert not (tmp_path / "out/train_forward").exists()


def test_verify_accepts_mutation_of_a_saved_tensor(tmp_path):
    _, backward = extract_training_graphs(tmp_path, "return (x.exp().mul_(2),)", x=[2])
    assert backward.run(exp=torch.ones(2), tangent_0=torch.ones(2))[0].tolist() == [
        2,
        2,
    ]


def test_primitives_expand_the_backward_kernels(tmp_path):
    body = "return (torch.nn.functional.silu(x).softmax(-1),)"
    _, backward = extract_training_graphs(
        tmp_path, body, {"primitives": True}, x=[2, 3]
    )
    assert backward.signature["primitives"] and "_backward" not in backward.code


def test_code_recorded_on_cuda_runs_on_the_cpu(tmp_path):
    body = """
        steps = torch.arange(3, device=device(type="cuda", index=0))
        return (x.to("cuda:0").cuda() * steps.to(device("cuda")),)
    """
    forward, _ = extract_training_graphs(tmp_path, body, x=[3])
    assert forward.run(x=torch.ones(3))[0].tolist() == [0, 1, 2]


def test_mutated_input_gets_a_gradient(tmp_path):
    forward, backward = extract_training_graphs(
        tmp_path, "x *= w\nreturn (x.relu_() + 1,)", x=[3], w=[3]
    )
    assert forward.get_targets("outputs", "mutation") == ["x"]
    assert backward.get_targets("outputs", "gradient") == ["x", "w"]


def test_inference_only_attention_kernel_gets_gradients(tmp_path):
    body = "return torch._native_multi_head_attention(x, x, x, 4, 2, w, b, pw, pb)"
    forward, backward = extract_training_graphs(
        tmp_path, body, x=[2, 3, 4], w=[12, 4], b=[12], pw=[4, 4], pb=[4]
    )
    inputs = forward.make_inputs()
    x, *weights = inputs.values()
    expected = torch._native_multi_head_attention(x, x, x, 4, 2, *weights)
    torch.testing.assert_close(
        forward.run(**inputs)[:2], expected, atol=1e-3, rtol=1e-3
    )
    assert len(backward.signature["outputs"]) == 5


def test_no_weights_are_allocated(tmp_path):
    options = {"verify": False}
    _, backward = extract_training_graphs(
        tmp_path, LINEAR_BODY, options, x=[1, 2**24], w=[2**24, 2**24]
    )
    assert backward.metas["w"].shape == [2**24, 2**24]


def test_argument_names_do_not_shadow_builtins_or_modules(tmp_path):
    body = "return (float * float.new_full((), 1e999).tanh() + operator * _,)"
    _, backward = extract_training_graphs(
        tmp_path, body, float=[2], operator=[2], _=[2]
    )
    assert backward.get_targets("outputs", "gradient") == ["float", "operator", "_"]
