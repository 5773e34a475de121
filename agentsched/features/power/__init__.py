"""Energy, and DVFS: lowering the CPU clock when that costs no latency."""
