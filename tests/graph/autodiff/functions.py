"""Defines a `torch.autograd.Function` from two plain functions."""

import torch


def make_function(forward, backward, **attributes):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods | attributes)
