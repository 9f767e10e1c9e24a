"""Creates a project for a library of ops, and builds its wheel."""
