"""Simulate a scenario, a preset, a trace or a recorded run, once under each policy, and compare them."""

import argparse
import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext

from agentsched.analysis import comparison
from agentsched.analysis.timeline import draw_timeline
from agentsched.cli import flags
from agentsched.config.policy_options import PolicyOptions, policy_notes
from agentsched.config.sim_options import SimulateOptions
from agentsched.formats.results import ResultFolder, summary_json
from agentsched.sim import runs, sources

_MOST_DRAWN = 20_000


def main(argv: Sequence[str]) -> int:
    parser = flags.Parser("simulate", __doc__)
    presets = ", ".join(sources.preset_names())
    parser.add_argument("source", help=f"a scenario file, a trace, a run folder, or a preset: {presets}")
    flags.add_policy(parser)
    flags.add_options(parser, PolicyOptions, SimulateOptions)
    # Known only so that they are refused with the reason.
    parser.add_argument("--speculate", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--speculate-from", dest="speculate", help=argparse.SUPPRESS)
    flags.add_output(parser, "folder for the result (default: none)")
    args = parser.parse_args(argv)

    options = SimulateOptions.of(flags.keywords(args, SimulateOptions) | {"speculate": args.speculate})
    scenario = sources.scenario_for(args.source, options)
    chosen = flags.chosen_policies(args, ",".join(sources.default_policies(scenario)), scenario.caps)
    unused = sources.unused_notes(scenario, SimulateOptions)
    unused += policy_notes(chosen, {**scenario.given, **flags.keywords(args, PolicyOptions)})
    scenario = dataclasses.replace(scenario, notes=[*scenario.notes, *unused])

    results = []
    with nullcontext() if args.out is None else ResultFolder(args.out) as folder:
        for policy in chosen:
            results.append(
                runs.simulate(scenario, policy, options.seeds, [folder.log(policy.name)] if folder else [])
            )
            if folder:
                folder.add(results[-1].summary, results[-1].environment)
        if folder and scenario.requests <= _MOST_DRAWN:
            draw_timeline(results, folder.path / "timeline.png")

    summaries, environment = [result.summary for result in results], results[-1].environment
    print(summary_json(environment, summaries) if args.json else comparison.render(summaries, environment))
    return int(any(run["counts"]["failed"] for run in summaries))
