"""The version of gradsmith."""

__version__ = "0.2.0"
