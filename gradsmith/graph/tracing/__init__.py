"""Records the operators that a program calls on traced tensors."""
