"""Figs 2-12 of Raj et al., arXiv 2511.00739 v3, from the simulator, and a scorecard. See docs/figures.md."""
