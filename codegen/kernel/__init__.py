"""The target-neutral kernel IR, and its schedule for a CPU."""
