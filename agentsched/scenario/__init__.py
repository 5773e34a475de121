"""What a simulation is of: a system, request classes, their sampled or replayed demands, and arrivals."""
