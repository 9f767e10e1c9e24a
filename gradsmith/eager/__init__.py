"""Registers generated ops with PyTorch's dispatcher and autograd engine."""

from gradsmith.eager.controller import Controller as Controller
from gradsmith.eager.grad_node import GradNode as GradNode
from gradsmith.eager.operator import Operator as Operator
from gradsmith.eager.registration import declare as declare
from gradsmith.eager.registration import load_package as load_package
from gradsmith.eager.sharding_rule import ShardingRule as ShardingRule
from gradsmith.eager.tensor_wrapper import TensorWrapper as TensorWrapper
