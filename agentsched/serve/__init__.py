"""`agentsched serve`: schedules a program that nobody rewrote, at its LLM calls and at its commands."""
