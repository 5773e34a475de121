"""Write a result folder as one self-contained HTML page, and as a trace that Perfetto opens."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from agentsched.analysis.text_table import printable
from agentsched.cli import flags
from agentsched.core.errors import InputError
from agentsched.formats import private

_TRACED = 10_000
_IN_PAGE = b'<meta name="generator" content="agentsched">'
_ENDS_TRACE = b'"generator": "agentsched"}}'


def main(argv: Sequence[str]) -> int:
    parser = flags.Parser("report", __doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --out folder of run or simulate")
    parser.add_argument("--policy", metavar="A,B", help="only these, in this order (default: all)")
    parser.add_argument(
        "--out", type=Path, metavar="PATH", help="a folder for both files (default: DIR), or NAME.html"
    )
    parser.add_argument("--no-text", action="store_true", help="leave out inputs, outputs and error messages")
    parser.add_argument(
        "--trace-requests",
        type=flags.whole(0),
        default=_TRACED,
        metavar="N",
        help=f"how many of each policy's requests the trace shows ({_TRACED:,}); 0 writes none",
    )
    args = parser.parse_args(argv)
    from agentsched.analysis.report import charts, folder, page, perfetto

    policies = None if args.policy is None else [name.strip() for name in args.policy.split(",")]
    traced = args.trace_requests
    found = folder.read(args.folder, policies, keep=max(traced, charts.ROWS), text=not args.no_text)
    out = args.out or found.path
    page_path, trace_path = out / "report.html", out / "trace.json"
    if out.suffix.lower() in (".html", ".htm") and not out.is_dir():
        page_path, trace_path = out, out.with_suffix(".trace.json")
    for path in (page_path, trace_path) if traced else (page_path,):
        _check_replaceable(path)

    _write(page_path, lambda file: file.write(page.render(found)))
    lines = [page.conclude(found)[0], *(warning for case in found.cases for warning in case.warnings)]
    lines.append(f"Report: {page_path}")
    if traced:
        _write(trace_path, lambda file: perfetto.write(found, traced, file))
        cut = any(len(case.recording.requests["id"]) > traced for case in found.cases)
        part = f" (the first {traced:,} requests of each policy; see --trace-requests)" if cut else ""
        lines.append(f"Trace for https://ui.perfetto.dev: {trace_path}{part}")
    print(*map(printable, lines), sep="\n")
    return 0


def _check_replaceable(path: Path) -> None:
    """Refuse to overwrite any file but an earlier report."""
    try:
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(200)
                file.seek(max(0, path.stat().st_size - 200))
                tail = file.read()
            if not head or _IN_PAGE in head or tail.rstrip().endswith(_ENDS_TRACE):
                return
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    raise InputError(f"{path} exists and is not one of our reports: move it, or give another --out")


def _write(path: Path, fill: Callable[[TextIO], object]) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(draft, "w", encoding="utf-8", opener=private.opener) as file:
            fill(file)
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Give another --out") from None
    finally:
        with suppress(OSError):
            draft.unlink()
