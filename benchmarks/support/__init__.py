"""The models, formulas, packages and timers that benchmarks and tests share."""
