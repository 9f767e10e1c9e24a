"""The formula language: parse, type, simplify, differentiate, schedule."""
