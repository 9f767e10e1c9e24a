"""The YAML specs that ship with gradsmith."""
