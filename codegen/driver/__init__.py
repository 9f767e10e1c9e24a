"""The driver: compiles specs into a generated package, and writes it."""
