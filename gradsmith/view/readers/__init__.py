"""Convert FX graphs, programs, samples and ops to diagrams."""
