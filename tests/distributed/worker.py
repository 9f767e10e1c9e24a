"""`python -m tests.distributed.worker DIRECTORY RANK` runs the scenarios as one rank."""

import importlib
import sys
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist


def main(directory, rank):
    sys.path.insert(0, str(directory))
    # One package is imported before torch.distributed.tensor, and the others after it.
    importlib.import_module("gradsmith.ops")
    assert "torch.distributed.tensor" not in sys.modules
    from tests.distributed import scenarios

    dist.init_process_group(
        "gloo",
        init_method=(directory / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=timedelta(seconds=120),
    )
    mesh = scenarios.init_device_mesh("cpu", (2,))
    for name, checks in scenarios.CHECKS.items():
        ops = importlib.import_module(name)
        assert (ops.backend == "cpp") == (name == "kernel_ops")
        for check in checks:
            print(f"{name}: {check.__name__}", flush=True)
            check(ops, mesh)
    dist.destroy_process_group()
    print("all checks passed")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
