"""The scheduler and its vocabulary. Standard library only: no clock, no I/O."""
