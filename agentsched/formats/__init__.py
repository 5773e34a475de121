"""The files that agentsched reads and writes."""
