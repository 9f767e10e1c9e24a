"""The generator: YAML -> model -> code. Nothing here imports torch."""
