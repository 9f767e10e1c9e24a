"""Reads and writes benchmarks/results.json, the headline figure of each benchmark."""

import json
from pathlib import Path
from typing import NamedTuple

RESULTS_PATH = Path(__file__).parents[1] / "results.json"


class Result(NamedTuple):
    job: str
    peer: str
    speedup: float


def read_results() -> list[Result]:
    return [Result(**fields) for fields in json.loads(RESULTS_PATH.read_bytes())]


def record_speedup(job: str, peer: str, speedup: float) -> None:
    """Store that `job` is `speedup` times as fast as `peer`, replacing the last figure."""
    results = [result for result in read_results() if result[:2] != (job, peer)]
    results.append(Result(job, peer, float(f"{speedup:.3g}")))
    results.sort(key=lambda result: -result.speedup)
    lines = ",\n".join(f"  {json.dumps(result._asdict())}" for result in results)
    RESULTS_PATH.write_text(f"[\n{lines}\n]\n", "utf-8")
