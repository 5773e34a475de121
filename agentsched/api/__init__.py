"""The functions and classes that `import agentsched` offers."""
