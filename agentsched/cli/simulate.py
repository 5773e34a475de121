"""Simulate a scenario, a preset, a trace or a recorded run, once under each policy, and compare them."""

import argparse
import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext

from agentsched.analysis import comparison
from agentsched.analysis.timeline import draw_timeline
from agentsched.cli import flags, power
from agentsched.features.trimming.sim import Trim
from agentsched.formats.results import ResultFolder, summary_json
from agentsched.gpu.size import GFLOPS, TRANSFER_GBS
from agentsched.scenario.definition import System
from agentsched.sim import runs, sources

_MOST_DRAWN = 20_000


def main(argv: Sequence[str]) -> int:
    parser = flags.Parser("simulate", __doc__)
    presets = ", ".join(sources.preset_names())
    parser.add_argument("source", help=f"a scenario file, a trace, a run folder, or a preset: {presets}")
    flags.add_load(parser)
    flags.add_policy(parser)
    group = parser.add_argument_group("machine (by default, the source's)")
    group.add_argument(
        "--cores", type=flags.whole(), metavar="N", help=f"of each node; {sources.TRACE_CORES} for a trace"
    )
    group.add_argument("--nodes", type=flags.whole(), metavar="N", help="equal machines in a cluster")
    group.add_argument("--cpu-speed", type=flags.amount(), metavar="X", help="2 is a CPU twice as fast")
    group.add_argument("--contention", type=flags.amount(zero=True), metavar="X", help="0 is ideal sharing")
    flags.add_gpu(group)
    group.add_argument("--gpu-speed", type=flags.amount(), metavar="X", help="2 is a GPU twice as fast")
    group.add_argument("--max-batch-tokens", type=flags.whole(), metavar="N", help="token budget of a step")
    flags.add_kv(parser)
    group = flags.add_prefill(parser)
    group.add_argument("--prefill-gflops", type=flags.amount(), metavar="X", help=f"of a core ({GFLOPS:g})")
    group.add_argument(
        "--transfer-gbs", type=flags.amount(), metavar="X", help=f"GB/s of a KV cache ({TRANSFER_GBS:g})"
    )
    power.add_flags(parser, real=False)
    group = parser.add_argument_group("statistics and traces")
    group.add_argument("--seeds", type=flags.whole(), default=1, metavar="N", help="for confidence intervals")
    group.add_argument(
        "--warmup", type=flags.amount(zero=True), metavar="SECONDS", help="left out of the figures"
    )
    group.add_argument("--max-gap", type=flags.amount(zero=True), metavar="SECONDS", help="cap on think time")
    group.add_argument(
        "--cpu-share", type=flags.amount(zero=True), metavar="X", help="of a traced tool's time"
    )
    group = parser.add_argument_group("context trimming (an estimate)")
    group.add_argument("--trim-share", type=flags.amount(), metavar="X", help="of stale tool output to drop")
    group.add_argument("--trim-every", type=flags.whole(), metavar="K", help=f"turns ({Trim.every})")
    group.add_argument(
        "--trim-cost", type=flags.whole(0), metavar="N", help=f"output tokens each time ({Trim.cost_tokens})"
    )
    # Known only so that they are refused with the reason.
    parser.add_argument("--speculate", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--speculate-from", dest="speculate", help=argparse.SUPPRESS)
    flags.add_output(parser, "folder for the result (default: none)")
    args = parser.parse_args(argv)

    names = ("requests", "rate", "concurrency", "seed", *(field.name for field in dataclasses.fields(System)))
    scenario = sources.adjust(
        sources.read_source(args.source, max_gap_s=args.max_gap, cpu_share=args.cpu_share),
        warmup_s=args.warmup,
        speculate=args.speculate,
        dvfs=power.governor(args.dvfs),
        dvfs_target_s=args.dvfs_target_s,
        power=args.power,
        trim_share=args.trim_share,
        trim_every=args.trim_every,
        trim_cost=args.trim_cost,
        **{name: getattr(args, name, None) for name in names},
    )
    chosen = flags.chosen_policies(args, ",".join(sources.default_policies(scenario)), scenario.caps)

    results = []
    with nullcontext() if args.out is None else ResultFolder(args.out) as folder:
        for policy in chosen:
            results.append(
                runs.simulate(scenario, policy, args.seeds, [folder.log(policy.name)] if folder else [])
            )
            if folder:
                folder.add(results[-1].summary, results[-1].environment)
        if folder and scenario.requests <= _MOST_DRAWN:
            draw_timeline(results, folder.path / "timeline.png")

    summaries, environment = [result.summary for result in results], results[-1].environment
    print(summary_json(environment, summaries) if args.json else comparison.render(summaries, environment))
    return int(any(run["counts"]["failed"] for run in summaries))
