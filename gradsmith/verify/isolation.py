"""Verifies each op in a process of its own.

A kernel that writes out of bounds may crash much later, or change the results of another
op. In its own process it affects only its own result, and the other ops still run.
"""

import faulthandler
import multiprocessing
import signal
import sys
import warnings
from collections.abc import Callable

import torch
from torch.autograd import forward_ad

from gradsmith.verify.report import Status, VerificationResult


def run_isolated(
    op_name: str, verify: Callable[[], VerificationResult]
) -> VerificationResult:
    """Return the result of `verify` in a forked process, or a failure if that crashes."""
    if sys.platform != "linux" or torch.cuda.is_initialized():
        return verify()  # A forked process could not use the system libraries, or CUDA.
    # The first use of forward mode is slow, and each fork would repeat it.
    with warnings.catch_warnings(action="ignore"), forward_ad.dual_level():
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_result() -> None:
        faulthandler.enable(file=2)
        torch.set_num_threads(1)  # The threads of OpenMP do not survive a fork.
        sender.send(verify())

    process = context.Process(target=send_result, daemon=True)
    with receiver:
        with sender:
            process.start()
        try:
            result: VerificationResult | None = receiver.recv()
        except EOFError:
            result = None
    process.join()
    exit_code = process.exitcode or 0
    if result is not None and not exit_code:
        return result
    cause = signal.strsignal(-exit_code) if exit_code < 0 else f"status {exit_code}"
    detail = f"the process that ran this op ended early: {cause}"
    return VerificationResult(op_name, Status.FAILED, detail)
