"""The functions and methods of Python and PyTorch that a helper in opspecs/ cannot define."""
