"""Runs the benchmarks named on the command line (default: all), one subprocess each."""

import pkgutil
import subprocess
import sys

import benchmarks

_SUPPORT_MODULES = ("__main__", "chart", "support")


def main() -> int:
    module_names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    all_names = [name for name in module_names if name not in _SUPPORT_MODULES]
    failure_count = 0
    for name in sys.argv[1:] or all_names:
        print(f"\n== {name}", flush=True)
        failure_count += (
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode != 0
        )
    return failure_count


if __name__ == "__main__":
    sys.exit(main())
