"""Readers and writers for images, tables and stored results."""
