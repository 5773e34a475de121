"""Read this machine's cores, memory, energy counters and processes, and share its cores with other runs."""
