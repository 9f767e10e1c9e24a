"""The formula IR: nodes, the op table, constructors, folding and shape inference."""

# Importing these registers their fold functions with the builder.
from gradsmith.codegen.formula.ir import fold, list_fold, shape_inference  # noqa: F401
