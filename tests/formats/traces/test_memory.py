"""Large traces are refused, or simulated, in memory that follows their size."""

import json
import resource
import subprocess
import sys
import tracemalloc

import pytest

import agentsched as ags

ROW_LIMIT = 20_000_000


@pytest.mark.parametrize(
    ("opening", "row"),
    [
        (b"", b'{"input_length":1}\n'),
        (b"[", b'{"input_length":1},'),
        (b"TIMESTAMP,ContextTokens,GeneratedTokens\r\n", b"1700000000,1000,100\r\n"),
    ],
)
def test_a_trace_past_the_row_limit_is_refused_before_it_is_parsed(tmp_path, opening, row):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (750 << 20, 750 << 20))

    with (path := tmp_path / "trace").open("wb") as file:
        file.writelines([opening, row, *[row * (ROW_LIMIT // 100)] * 100])
    command = [sys.executable, "-m", "agentsched", "simulate", path]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, check=False)
    path.unlink()
    assert done.returncode == 2 and "more than the limit of 20,000,000 rows" in done.stderr


@pytest.mark.parametrize("beside_a_long_call", [False, True])
def test_two_wide_fans_of_calls_take_memory_in_proportion(tmp_path, beside_a_long_call):
    def peak_bytes(width):
        times_s = [(1, 2)] * width + [(3, 4)] * width + [(1, 5)] * beside_a_long_call
        spans = [
            {
                "traceId": "a1",
                "spanId": f"{id:x}",
                "name": "execute_tool search",
                "startTimeUnixNano": start_s * 10**9,
                "endTimeUnixNano": end_s * 10**9,
            }
            for id, (start_s, end_s) in enumerate(times_s, 1)
        ]
        (path := tmp_path / "spans.json").write_text(json.dumps(spans))
        tracemalloc.start()
        try:
            assert len(ags.simulate(path, policy="fcfs").spans) == len(spans)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1)  # What is imported on first use must not count.
    assert peak_bytes(1500) < 7 * peak_bytes(300)
