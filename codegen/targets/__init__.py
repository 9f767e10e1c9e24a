"""The code printers. Each target language has one subpackage."""
