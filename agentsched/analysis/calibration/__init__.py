"""Fit a GPU profile to measurements of an LLM server. The entry point is `fitting.calibrate`."""
