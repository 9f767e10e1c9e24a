"""Importing this module raises if the installed Python or torch cannot capture graphs."""

from gradsmith import internals

internals.compatibility.check_graph_requirements()
