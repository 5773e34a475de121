"""Fit the GPU presets again: `python -m agentsched.experiments.fit_presets DATA_FOLDER`."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from agentsched.analysis.calibration.fitting import calibrate
from agentsched.analysis.calibration.selection import choose
from agentsched.formats.measurements import read_measurements
from agentsched.gpu import profile as profiles

_SWEEPS = "concurrency_sweeps.csv"
_SWEEP_CREDIT = "ai-dynamo/aiconfigurator, silicon_sample.csv (Apache-2.0)"
_LOG_CREDIT = "casys-kaist/LLMServingSim, bench/examples (MIT)"


class Recipe(NamedTuple):
    """`kv_tokens` is an assumed size, for data that neither states nor shows one."""

    hardware: str
    file: str
    series: str | None = None
    kv_tokens: int | None = None


def _room(memory_gb: float, weights_gb: float, token_bytes: int) -> int:
    """The KV tokens that fit in 90% of the memory after the weights and 2 GB of activations."""
    return int(round((0.9 * memory_gb - weights_gb - 2) * 1e9 / token_bytes, -4))


# A token's keys and values take 2 x layers x KV heads x head size x bytes.
RECIPES = {
    "rtxpro6000-llama-3.1-8b": Recipe(
        "RTX PRO 6000", "RTXPRO6000_Llama-3.1-8B.requests.jsonl", None, _room(102, 16, 2 * 32 * 8 * 128 * 2)
    ),
    "rtx4090-llama-3.1-8b": Recipe("RTX 4090", "RTX4090_Llama-3.1-8B.requests.jsonl"),
    "h100x4-llama-3.1-70b": Recipe(
        "4 x H100 SXM, fp8", _SWEEPS, "Llama-3.1-70B,h100_sxm,vllm,tp=4", _room(340, 73, 2 * 80 * 8 * 128 * 2)
    ),
    "h200x2-llama-3.1-70b": Recipe(
        "2 x H200 SXM, fp8", _SWEEPS, "Llama-3.1-70B,h200_sxm,vllm,tp=2", _room(300, 73, 2 * 80 * 8 * 128 * 2)
    ),
    "h100x2-gpt-oss-120b": Recipe("2 x H100 SXM, fp4", _SWEEPS, "gpt-oss-120b,h100_sxm,0.18.0,tp=2"),
    "b200-gpt-oss-120b": Recipe("B200 SXM, fp4", _SWEEPS, "gpt-oss-120b,b200_sxm,0.15.1,tp=1"),
    "h200x8-deepseek-r1": Recipe("8 x H200 SXM, fp8", _SWEEPS, "DeepSeek-R1,h200_sxm,sglang,0.5.9"),
    "b200x4-minimax-m2.5": Recipe("4 x B200 SXM, fp8", _SWEEPS, "MiniMax-M2.5,b200_sxm,0.19.0,fp8,tp=4"),
}


def preset_text(name: str, data: Path) -> str:
    recipe = RECIPES[name]
    series = choose(read_measurements([data / recipe.file]), recipe.series)
    result = calibrate(series, name, kv_tokens=recipe.kv_tokens)
    credit = _SWEEP_CREDIT if recipe.series else _LOG_CREDIT
    profile = dataclasses.replace(result.profile, source=f"{recipe.hardware}, measured by {credit}")
    notes = [note.partition(" Give --")[0] for note in result.notes]
    if recipe.kv_tokens:
        notes.append("Assumed kv_tokens: 90% of the memory, less the weights and 2 GB, at 16 bits a value.")
    lines = ["Written by experiments/fit_presets.py.", f"Errors: {result.method}.", *notes]
    return "".join(f"# {line}\n" for line in lines) + profiles.dump_profile(profile)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder with {_SWEEPS} and the per-request logs")
    parser.add_argument("--out", type=Path, default=Path(profiles.__file__).with_name("presets"))
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    for name in RECIPES:
        path = args.out / f"{name}.toml"
        path.write_text(preset_text(name, args.data), encoding="utf-8")
        print(path)


if __name__ == "__main__":
    main()
