"""One folder for each feature that is added to scheduling.

A feature's own modules read no clock and do no I/O. Its `runtime` package and its `sim` module hook it into
the two drivers, as an observer of the scheduler's events or as a wrapper that turns one call into others.
"""
