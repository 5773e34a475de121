"""The simulator: the scheduler and its policies, unchanged, on a modelled machine."""
