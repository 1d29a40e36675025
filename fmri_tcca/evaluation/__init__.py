"""Evaluation against a ground truth: simulated runs, injection of signals into real runs, and QC-FC."""
