"""Figs 2-12 of Raj et al., arXiv 2511.00739 v3, simulated and scored. See docs/benchmarks.md."""
