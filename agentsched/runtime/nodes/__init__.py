"""Support for a Ray cluster of several machines: node membership, and sending files to nodes."""
