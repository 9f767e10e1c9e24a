"""Saves training graphs as a `.pt2` archive."""

import json
from dataclasses import replace
from pathlib import Path

from gradsmith import internals
from gradsmith.filesystem import replace_atomically
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.export.exported_program import build_exported_program
from gradsmith.graph.export.joint_program import build_joint_program
from gradsmith.graph.export.manifest import MANIFEST_NAME, build_manifest
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.passes.rng_replay import REPLAY_OPS


def save_archive(captured: CaptureResult, partition: Partition, path: Path) -> None:
    """Write the joint graph with its weights, provenance and manifest to `path`."""
    if any(node.op in REPLAY_OPS for node in partition.forward.nodes):
        options = replace(captured.program.options, is_exported=True)
        partition = Partition(replace(captured.program, options=options))
    program = build_joint_program(captured, partition)
    for node in program.graph.nodes:
        # Export stores the entry "custom" as JSON.
        node.meta["custom"] = {"gradsmith": node.meta["gradsmith"]}
    exported_program = build_exported_program(program)
    manifest = json.dumps(build_manifest(captured, partition))
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        internals.fx_graphs.save_exported_program(
            exported_program, file, {MANIFEST_NAME: manifest}
        )
