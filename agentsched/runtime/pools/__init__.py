"""Tool workers: starting them, running calls in them, and replacing those that die or time out."""
