"""Finds, measures and ends process trees."""
