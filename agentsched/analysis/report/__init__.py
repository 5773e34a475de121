"""A result folder as one HTML page and a Perfetto trace, and one result as a notebook shows it."""
