"""Tests the gradients of a generated package on inputs derived from its specs."""

from gradsmith.verify.report import Status as Status
from gradsmith.verify.report import VerificationResult as VerificationResult
from gradsmith.verify.runner import Verification as Verification
