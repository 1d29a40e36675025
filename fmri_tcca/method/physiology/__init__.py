"""Cardiac and respiratory recordings, and the regressors that are derived from them."""
