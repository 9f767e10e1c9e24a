"""The names that generated code uses to launch its kernels, as `gpu.NAME`."""

from gradsmith.gpu.counters import decline as decline
from gradsmith.gpu.geometry import Layout as Layout
from gradsmith.gpu.geometry import Operand as Operand
from gradsmith.gpu.loops import LoopProgram as LoopProgram
from gradsmith.gpu.loops import Role as Role
from gradsmith.gpu.loops import get_first_step as get_first_step
from gradsmith.gpu.program import Program as Program
from gradsmith.gpu.widths import check_output_width as check_output_width
from gradsmith.gpu.widths import concatenate_widths as concatenate_widths
from gradsmith.gpu.widths import match_widths as match_widths
from gradsmith.gpu.widths import resolve_slice as resolve_slice
