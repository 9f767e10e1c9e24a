"""The table of targets. A new target needs a module here, and an entry in `TARGETS`."""

from gradsmith.codegen.driver.target import Target
from gradsmith.codegen.driver.targets import cpp, python, triton

TARGETS = (
    Target(python.render_op, python.plan_files),
    Target(cpp.render_op, cpp.plan_files),
    Target(triton.render_op, triton.plan_files),
)
