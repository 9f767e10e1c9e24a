"""The base class, runtime functions and registry of generated grad makers."""

from gradsmith.makers.base import GradMaker as GradMaker
from gradsmith.makers.registry import OpRule as OpRule
from gradsmith.makers.registry import find_rule as find_rule
from gradsmith.makers.registry import register as register
