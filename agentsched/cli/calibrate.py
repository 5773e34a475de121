"""Fit a GPU profile to measurements of an LLM server, and print its error on measurements held out."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from agentsched.analysis.calibration import calibration_text, selection
from agentsched.analysis.calibration.fitting import calibrate
from agentsched.analysis.text_table import printable
from agentsched.cli import flags
from agentsched.core.errors import InputError
from agentsched.formats.measurements import read_measurements
from agentsched.gpu.profile import dump_profile

_LIMITS = {
    "max_seqs": "most sequences in a step",
    "max_batch_tokens": "most tokens in a step",
    "kv_tokens": "size of the KV cache",
    "gpus": "GPUs that the measured replica used",
}


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    found = read_measurements(args.files)
    if args.list:
        labels = [dict(series.labels) for series in found]
        print(
            json.dumps({"format": 1, "series": labels}, indent=2) if args.json else selection.listing(found)
        )
        return 0
    series = selection.choose(found, args.series)
    out = None if args.out is None else Path(args.out)
    if out is not None:
        _check_out(out, args.files, args.force)
    name = printable((out or Path(args.files[0])).stem)
    result = calibrate(series, name, **{limit: getattr(args, limit) for limit in _LIMITS})
    if out is not None:
        _write(out, dump_profile(result.profile), args.force)

    if args.json:
        print(json.dumps({"format": 1, **calibration_text.as_json(result), "out": args.out}, indent=2))
    elif out is None:
        print(
            calibration_text.as_text(result),
            "Nothing was written: give --out FILE to keep the profile.",
            sep="\n\n",
        )
    else:
        print(
            calibration_text.as_text(result),
            printable(f"Wrote {out}, fitted with nothing held out."),
            sep="\n\n",
        )
    return 0


def _parser() -> flags.Parser:
    parser = flags.Parser("calibrate", __doc__)
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a CSV with concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms, a per-request log, "
        "or results of `vllm bench serve`",
    )
    parser.add_argument("--series", metavar="WHICH", help="of several: a number from --list, or LABEL,LABEL")
    parser.add_argument("--list", action="store_true", help="list the series in the files, and stop")
    engine = parser.add_argument_group("the measured engine (default: from NAME.meta.json beside a log)")
    for limit, meaning in _LIMITS.items():
        engine.add_argument(
            f"--{limit.replace('_', '-')}", type=flags.whole(1, 10**12), metavar="N", help=meaning
        )
    output = parser.add_argument_group("output")
    output.add_argument("--out", metavar="FILE", help="write the profile, for --gpu FILE")
    output.add_argument("--force", action="store_true", help="replace --out if it exists")
    output.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def _check_out(out: Path, inputs: Sequence[str], force: bool) -> None:
    """Refuse before the fit, which takes seconds."""
    if os.path.isdir(out):
        raise InputError(f"--out {out} is a folder: name a file, such as gpu.toml")
    if os.path.exists(out) and any(out.samefile(path) for path in inputs):
        raise InputError(f"--out {out} is one of the files to read")
    if os.path.lexists(out) and not force:
        raise InputError(f"{out} exists: give --force to replace it, or another --out")


def _write(out: Path, text: str, force: bool) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w" if force else "x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
