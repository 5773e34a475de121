"""Causal prefill attention in float32: our kernel against torch's SDPA."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

from agentsched.analysis.table import table
from agentsched.attention import attention, kernel_name
from agentsched.core.errors import InputError, check_count

DEFAULT_SHAPES = "9/3/64"  # SmolLM2-135M
DEFAULT_LENGTHS = "256,512,1024,2048,4096"
# A call at 256 tokens takes under a millisecond, so a sample repeats it for about this long.
SAMPLE_S = 0.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shapes",
        default=DEFAULT_SHAPES,
        help="HEADS/KV_HEADS/DIM, separated by commas (default: %(default)s)",
    )
    parser.add_argument("--lengths", default=DEFAULT_LENGTHS, help="in tokens (default: %(default)s)")
    parser.add_argument("--threads", type=int, help="for both sides (default: torch's count)")
    parser.add_argument("--rounds", type=int, default=11, help="interleaved rounds (default: %(default)s)")


def measure(args: argparse.Namespace) -> dict[str, Any]:
    shapes = [_shape(text) for text in args.shapes.split(",")]
    lengths = _counts("--lengths", args.lengths, ",")
    check_count("--threads", args.threads)
    check_count("--rounds", args.rounds)

    import torch

    threads_before = torch.get_num_threads()
    threads = args.threads or threads_before
    torch.set_num_threads(threads)
    try:
        cases = [_compare(*shape, length, args.rounds) for shape in shapes for length in lengths]
    finally:
        torch.set_num_threads(threads_before)
    return {
        "format": 1,
        "basis": "measured",
        "kernel": kernel_name(),
        "torch": str(torch.__version__),
        "torch_isa": torch.backends.cpu.get_cpu_capability(),
        "threads": threads,
        "rounds": args.rounds,
        "cases": cases,
        "geomean_speedup": statistics.geometric_mean(case["speedup"] for case in cases),
    }


def render(report: dict[str, Any]) -> str:
    header = ["heads/KV/dim", "length", "kernel ms", "SDPA ms", "kernel GFLOP/s", "speed-up", "difference"]
    rows = [
        [
            f"{case['heads']}/{case['kv_heads']}/{case['dim']}",
            str(case["length"]),
            f"{case['kernel_s'] * 1e3:.2f}",
            f"{case['sdpa_s'] * 1e3:.2f}",
            f"{case['kernel_gflops']:.0f}",
            f"{case['speedup']:.2f}x",
            f"{case['max_difference']:.0e}",
        ]
        for case in report["cases"]
    ]
    return (
        f"{report['kernel']} against SDPA (torch {report['torch']}, {report['torch_isa']}), "
        f"causal, float32, threads: {report['threads']}\n\n{table(header, rows)}\n\n"
        f"Geometric mean {report['geomean_speedup']:.2f}x "
        f"({report['basis']}; medians of {report['rounds']} interleaved rounds)"
    )


def _compare(heads: int, kv_heads: int, dim: int, length: int, rounds: int) -> dict[str, Any]:
    import torch

    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, n, length, dim, generator=generator) for n in (heads, kv_heads, kv_heads))

    def kernel() -> Any:
        return attention(q, k, v)

    def sdpa() -> Any:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    difference = (kernel() - sdpa()).abs().max().item()  # warms both, too
    calls = max(1, round(SAMPLE_S / _time_s(sdpa, 1)))
    kernel_s: list[float] = []
    sdpa_s: list[float] = []
    sides = [(kernel, kernel_s), (sdpa, sdpa_s)]
    for _ in range(rounds):
        for call, samples in sides:
            samples.append(_time_s(call, calls))
        sides.reverse()
    useful_gflop = 2 * heads * dim * length * (length + 1) / 1e9
    return {
        "heads": heads,
        "kv_heads": kv_heads,
        "dim": dim,
        "length": length,
        "kernel_s": statistics.median(kernel_s),
        "sdpa_s": statistics.median(sdpa_s),
        "kernel_gflops": useful_gflop / statistics.median(kernel_s),
        "sdpa_gflops": useful_gflop / statistics.median(sdpa_s),
        "speedup": statistics.median(theirs / ours for ours, theirs in zip(kernel_s, sdpa_s, strict=True)),
        "max_difference": difference,
    }


def _time_s(call: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def _shape(text: str) -> tuple[int, int, int]:
    counts = _counts("--shapes", text, "/")
    if len(counts) != 3 or counts[0] % counts[1]:
        raise InputError(f"--shapes takes HEADS/KV_HEADS/DIM with HEADS a multiple of KV_HEADS, not {text!r}")
    return counts[0], counts[1], counts[2]


def _counts(flag: str, text: str, separator: str) -> list[int]:
    parts = [part.strip() for part in text.split(separator)]
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"{flag} takes whole numbers above 0, separated by {separator!r}, not {text!r}")
    return [int(part) for part in parts]
