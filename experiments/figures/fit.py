"""Fit the model to the calibration rows: `python -m agentsched.experiments.figures.fit > fitted.toml`.

Each stage minimises the squared logarithms of ours over published, with equal weights.
"""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .baselines import Baselines
from .claims import CLAIMS
from .model import Model
from .parameters import FIXED, FORMAT, STAGES, Stage


def residuals(stage: Stage, values: Mapping[str, float]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        baselines = Baselines(Model(values, Path(folder)))
        return [math.log(baselines.value(key) / CLAIMS[key].published) for key in stage.rows]


def fit_stage(stage: Stage, known: Mapping[str, float]) -> dict[str, float]:
    import numpy as np
    from scipy.optimize import least_squares

    starts, lows, highs = np.log([free[1:4] for free in stage.free]).T

    def values(logs: "np.ndarray") -> dict[str, float]:
        return {free.name: math.exp(log) for free, log in zip(stage.free, logs, strict=True)}

    def errors(logs: "np.ndarray") -> "np.ndarray":
        return np.array(residuals(stage, {**known, **values(logs)}))

    def slopes(logs: "np.ndarray") -> "np.ndarray":
        # Token counts are whole, so a small step would find no slope.
        here, steps = errors(logs), np.where(logs + 0.03 < highs, 0.03, -0.03)
        return np.transpose([(errors(logs + move) - here) / move.sum() for move in np.diag(steps)])

    best = least_squares(errors, starts, slopes, (lows, highs), ftol=1e-4, xtol=1e-4, max_nfev=40)
    return {name: float(f"{value:.4g}") for name, value in values(best.x).items()}


def main() -> None:
    values: dict[str, float] = {}
    for stage in STAGES:
        values |= fit_stage(stage, FIXED | values)
    print(f"# Written by fit.py. parameters.py says what each is.\nformat = {FORMAT}\n\n[values]")
    for name, value in values.items():
        print(f'"{name}" = {value!r}')


if __name__ == "__main__":
    main()
