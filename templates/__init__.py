"""Jinja templates. They define the layout of generated files and contain no analysis."""
