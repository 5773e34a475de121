"""Runs on a Ray cluster of several machines: who is there, and what has to reach them."""
