"""Writes model files of random weights, to measure speed on."""
