"""The graph representation that tracing records and the passes transform."""
