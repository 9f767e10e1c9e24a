"""Traces `torch.cond` and `scan` into subgraphs, and differentiates those."""
