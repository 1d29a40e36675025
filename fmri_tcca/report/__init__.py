"""Self-contained HTML reports and methods text, for single runs and for studies."""
