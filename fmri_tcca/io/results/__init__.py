"""Stored results: file names, formats, ownership, locking and atomic writes."""
