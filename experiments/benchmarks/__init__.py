"""One module for each `agentsched bench NAME`."""
