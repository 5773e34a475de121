"""Find the cheapest cores, GPUs, policy and caps that meet a latency target, or the highest rate."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from agentsched.cli import flags
from agentsched.core.errors import InputError
from agentsched.formats import private
from agentsched.formats.plain import plain
from agentsched.planning import plan, question
from agentsched.sim import sources


def main(argv: Sequence[str]) -> int:
    settings = vars(_parser().parse_args(argv))
    out, as_json = settings.pop("out"), settings.pop("json")
    settings["p90"] = _targets_s(settings["p90"])
    if out is not None:
        _check_folder(out)
    found = plan(settings.pop("source"), progress=sys.stderr.isatty(), **settings)

    document = json.dumps(plain(found.summary), indent=2, allow_nan=False)
    print(document if as_json else found)
    if out is not None:
        try:
            private.make_folder(out)
            private.write_text(out / "plan.json", document + "\n")
            found.figure().savefig(out / "plan.png", dpi=120)
        except OSError as error:
            raise InputError(f"cannot write the plan to {out}: {error.strerror}") from None
        print(f"Wrote {out / 'plan.json'} and {out / 'plan.png'}.", file=sys.stderr)
    return int(not found.feasible)


def _parser() -> flags.Parser:
    parser, whole, amount = flags.Parser("plan", __doc__), flags.whole(), flags.amount()
    seconds = flags.amount(zero=True)
    presets = ", ".join(sources.preset_names())
    parser.add_argument("source", help=f"a scenario file, a trace, a run folder, or a preset: {presets}")
    parser.add_argument(
        "--p90",
        action="append",
        required=True,
        metavar="SECONDS",
        help="the target for all requests together, or for classes: 8,chat=2",
    )
    flags.add_load(parser)
    flags.add_policy(parser)
    group = parser.add_argument_group("machine (what is given is fixed, and the rest is sought)")
    group.add_argument("--cores", type=whole, metavar="N", help="with no load given, seek the highest rate")
    group.add_argument("--nodes", type=whole, metavar="N", help="equal machines; cores are then each one's")
    group.add_argument("--cpu-speed", type=amount, metavar="X", help="2 is a CPU twice as fast")
    group.add_argument("--contention", type=seconds, metavar="X", help="0 is ideal sharing")
    flags.add_gpu(group)
    group.add_argument("--max-batch-tokens", type=whole, metavar="N", help="token budget of a step")
    group.add_argument("--max-cores", type=whole, metavar="N", help=f"default {question.MAX_CORES}")
    group.add_argument("--max-gpus", type=whole, metavar="N", help=f"default {question.MAX_GPUS}")
    group = parser.add_argument_group(f"prices (by default a GPU costs {question.CORES_A_GPU:g} cores)")
    group.add_argument("--core-price", type=amount, metavar="X", help="in any unit, such as dollars an hour")
    group.add_argument("--gpu-price", type=amount, metavar="X", help="of one GPU, in the same unit")
    group = parser.add_argument_group("statistics and traces")
    group.add_argument("--warmup", dest="warmup_s", type=seconds, metavar="SECONDS", help="left out")
    group.add_argument("--max-gap", dest="max_gap_s", type=seconds, metavar="SECONDS", help="of think time")
    group.add_argument("--cpu-share", type=seconds, metavar="X", help="of a traced tool's time")
    group = parser.add_argument_group("where the simulations run")
    group.add_argument("--jobs", type=whole, metavar="N", help="at once (default: one for each core)")
    group.add_argument("--address", metavar="HOST:PORT", help="of a Ray cluster to run them on")
    group = parser.add_argument_group("output")
    group.add_argument("--out", type=Path, metavar="DIR", help="folder for plan.json and the chart plan.png")
    group.add_argument("--json", action="store_true", help="print plan.json alone on standard output")
    return parser


def _targets_s(given: Sequence[str]) -> dict[str, float]:
    targets_s: dict[str, float] = {}
    for item in ",".join(given).split(","):
        name, _, value = (part.strip() for part in item.rpartition("="))
        if (name := name or question.ALL) in targets_s:
            raise InputError(f"--p90 has two targets for {'all requests' if name == question.ALL else name}")
        try:
            targets_s[name] = flags.amount()(value)
        except argparse.ArgumentTypeError as error:
            raise InputError(f"--p90 takes SECONDS or CLASS=SECONDS, and the seconds {error}") from None
    return targets_s


def _check_folder(out: Path) -> None:
    """Before the search, so that its time is not lost."""
    if (out / "plan.json").exists() or (out / "plan.png").exists():
        raise InputError(f"cannot write the plan to {out}: it already holds one")
    nearest = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise InputError(f"cannot write the plan to {out}: {nearest} is not a folder")
