"""Energy counters and the real CPU clock."""
