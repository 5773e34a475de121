"""Fits a GPU profile to measurements of an LLM server. `fitting.calibrate` is the way in."""
