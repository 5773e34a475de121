"""A model of an LLM server on GPUs. It has no clock, so the simulator and the emulator both drive it."""
