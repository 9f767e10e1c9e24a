"""Finds what gradsmith uses of PyTorch. Run it to rewrite internals/torch_api.json."""

import ast
import json
import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
API_PATH = ROOT / "gradsmith/internals/torch_api.json"
#: Private attributes that the source reads from instances, where no path shows the type.
INSTANCE_ATTRIBUTES = {
    "torch.Tensor": "_backward_hooks _is_view _post_accumulate_grad_hooks _version",
    "torch.UntypedStorage": "_cdata",
    "torch.autograd.Function": "_backward_cls",
    "torch.autograd.function.BackwardCFunction": "_raw_saved_tensors",
    "torch.fx.Graph()": "_find_nodes_lookup_table _graph_namespace _insert _len",
    "torch.fx.graph._Namespace()": "_obj_to_name _used_names",
    "torch.library.Library": "_destroy",
    "torch.nn.Module()": "_parameters _buffers _modules _non_persistent_buffers_set "
    "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks "
    "_compiled_call_impl",
    "torch.ops.aten.relu.default": "_schema _op _op_dk",
    "torch.utils._python_dispatch.TorchDispatchMode": "_should_skip_dynamo",
}
#: Attributes of objects that take arguments or side effects to construct. Each is only
#: read, or is assigned and has a test of its effect, so a change cannot go unnoticed.
UNCHECKED_ATTRIBUTES = {
    "_backward_fn",
    "_setup_context_fn",
    "_code",
    "_fsdp_param_groups",
    "_get_fsdp_state",
    "_is_param",
    "_lineno_map",
    "_opt_called",
    "_optimizer_step_post_hooks",
    "_optimizer_step_pre_hooks",
    "_post_forward",
    "_pre_forward",
    "_registration_handles",
}


def parse_internals():
    paths = sorted((ROOT / "gradsmith/internals").glob("*.py"))
    return [ast.parse(path.read_text("utf-8")) for path in paths]


def is_private(name):
    return bool(re.search(r"(^|\.)_[A-Za-z]", name))


def find_dotted_names(tree):
    """Yield each private path that starts at `torch` or at a name imported from it."""
    aliases = {"torch": "torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "torch":
            for alias in node.names:
                aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    yield from filter(is_private, aliases.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, path = ast.unparse(node).partition(".")
            if root in aliases and re.fullmatch(r"[\w.]+", path):
                yield from filter(is_private, [f"{aliases[root]}.{path}"])


def find_private_names():
    names = {name for tree in parse_internals() for name in find_dotted_names(tree)}
    for owner, attributes in INSTANCE_ATTRIBUTES.items():
        names.update(f"{owner}.{attribute}" for attribute in attributes.split())
    # The check of a name covers each prefix of its path.
    return sorted(names - {name.rpartition(".")[0] for name in names})


def find_lazy_names():
    return sorted(
        node.args[0].value
        for tree in parse_internals()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "import_private_name"
    )


def describe_api():
    from gradsmith.internals import compatibility

    def describe_names(names):
        return {
            name: compatibility.get_parameters(compatibility.resolve_name(name))
            for name in names
        }

    paths = [*ROOT.glob("gradsmith/**/*.py"), *ROOT.glob("generated/**/*.py")]
    source = "".join(path.read_text("utf-8") for path in paths)
    return {
        "tested_version": torch.__version__.partition("+")[0],
        "names": describe_names(find_private_names()),
        "lazy_names": describe_names(find_lazy_names()),
        "schemas": {
            name: compatibility.format_schema(schema)
            for name in sorted(compatibility.find_operator_names(source))
            if (schema := compatibility.find_schema(name)) is not None
        },
    }


def write_api(api):
    """Write one entry on each line, so that a diff shows what PyTorch changed."""
    text = json.dumps(api, indent=1)
    text = re.sub(
        r"\[\n\s+(.*?)\n\s+\]",
        lambda match: f"[{' '.join(match[1].split())}]",
        text,
        flags=re.S,
    )
    API_PATH.write_text(text + "\n", "utf-8")


if __name__ == "__main__":
    # The import of gradsmith.internals checks the file, which may be out of date.
    write_api({"names": {}, "schemas": {}})
    write_api(describe_api())
