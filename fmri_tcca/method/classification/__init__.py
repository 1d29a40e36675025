"""Metrics and rules that classify components as artefact or BOLD signal. Start with `rules.py`."""
