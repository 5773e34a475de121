"""Measures what the requests of a workload cost, and writes them down as a scenario."""
