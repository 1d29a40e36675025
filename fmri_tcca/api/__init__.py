"""Signatures and docstrings of the public functions, which call the same workflows as the command line."""
