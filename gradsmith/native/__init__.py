"""Compiles and loads the C++ of generated packages."""
