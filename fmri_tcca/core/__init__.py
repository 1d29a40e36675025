"""Numerical routines on plain arrays, with no dependency on fMRI data or file formats."""
