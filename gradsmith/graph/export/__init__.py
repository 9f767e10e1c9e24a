"""Writes graphs as exported programs, `.pt2` archives and ONNX models."""
