"""The rules for the KV cache, simulated: each alone, the addition to `ttl`, and sticky replicas."""

import argparse
import dataclasses
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from agentsched.analysis.comparison import figure, percent
from agentsched.analysis.text_table import table
from agentsched.core.policy import Policy, Rules, Setting
from agentsched.features.kv import KV_RULES
from agentsched.policies.auto import Auto
from agentsched.policies.per_core import PerCore
from agentsched.scenario.definition import Scenario
from agentsched.sim import runs, sources

from . import _foresight, _weka

FORESIGHT = "knows the future"
GAPS_S = {"capped at 60 s": 60.0, "as recorded": None}
SCARCE_CORES = (4, 8, 16)
KV_TOKENS = (560_000, 150_000, 50_000)
"""The profile's own cache, which holds all 128 programs of the preset, and two that do not."""
VARIANTS: dict[str, dict[str, Any]] = {
    "lru": {"kv": "lru"},
    "ttl, no core wait": {"kv": "ttl", "kv_core_wait": False},
    "ttl": {"kv": "ttl"},
    "workflow": {"kv": "workflow"},
}
REPLICAS = 4


@dataclass(frozen=True)
class _Sticky:
    name: ClassVar[str] = "sticky"

    def build(self, setting: Setting) -> Rules:
        return dataclasses.replace(PerCore().build(setting), sticky=True)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    recorded = {gaps: _weka.scenario(args.trace, max_gap_s) for gaps, max_gap_s in GAPS_S.items()}
    return {
        "basis": "simulated",
        "seeds": args.rounds,
        "rules": [{"gaps": gaps, **row} for gaps, scenario in recorded.items() for row in _alone(scenario)],
        "core_wait": [_scarce(cores, size, args.rounds) for cores in SCARCE_CORES for size in KV_TOKENS],
        "replicas": [
            {"source": "WEKA, capped gaps", **_replicas(next(iter(recorded.values())))},
            {"source": "swe_agent", **_replicas(sources.read_source("swe_agent"))},
        ],
    }


def render(report: dict[str, Any]) -> str:
    rules = (
        [row["gaps"], row["policy"], row["kv"], *_cells(row), f"{row['recomputed_tokens'] / 1e6:.1f}M"]
        for row in report["rules"]
    )
    scarce = (
        [
            str(row["cores"]),
            f"{row['kv_tokens']:,}",
            *("{} ({})".format(*_cells(row[variant])) for variant in VARIANTS),
            f"{row['ttl, no core wait']['mean_s'] / row['ttl']['mean_s']:.2f}x",
        ]
        for row in report["core_wait"]
    )
    replicas = (
        [row["source"], *_cells(row["least_busy"]), *_cells(row["sticky"])] for row in report["replicas"]
    )
    return "\n\n".join(
        [
            "Mean program time in seconds (simulated, WEKA, beyond the GPU profile's fitted range)\n"
            + table(("gaps", "policy", "kv", "mean", "hit rate", "recomputed"), rules, labels=3),
            f"The same, and the hit rate, for swe_agent under per-core (simulated, {report['seeds']} seeds)\n"
            + table(("cores", "KV tokens", *VARIANTS, "gain of core wait"), scarce),
            f"The same on {REPLICAS} replicas that share that KV cache, under per-core and lru (simulated)\n"
            + table(("source", "least busy", "hit rate", "sticky", "hit rate"), replicas),
        ]
    )


def _cells(row: dict[str, Any]) -> list[str]:
    return [figure(row["mean_s"]), percent(row["hit_rate"])]


def _figures(summaries: Sequence[dict[str, Any]]) -> dict[str, float]:
    caches = [summary["kv"] or {} for summary in summaries]
    return {
        "mean_s": statistics.fmean(summary["latency_s"]["total"]["mean"] for summary in summaries),
        **{
            key: statistics.fmean(kv.get(key, 0) for kv in caches)
            for key in ("hit_rate", "recomputed_tokens")
        },
    }


def _run(scenario: Scenario, policy: Policy, seeds: int = 1, **settings: Any) -> dict[str, float]:
    varied = (sources.adjust(scenario, seed=seed, **settings) for seed in range(seeds))
    return _figures([runs.simulate(each, policy).summary for each in varied])


def _alone(scenario: Scenario) -> Iterable[dict[str, Any]]:
    policies: tuple[Policy, ...] = PerCore(), Auto()
    for policy in policies:
        for rule in KV_RULES:
            yield {"policy": policy.name, "kv": rule, **_run(scenario, policy, kv=rule)}
        yield {"policy": policy.name, "kv": FORESIGHT, **_figures([_foresight.summary(scenario, policy)])}


def _scarce(cores: int, kv_tokens: int, seeds: int) -> dict[str, Any]:
    machine: dict[str, Any] = {"cores": cores, "kv_tokens": kv_tokens}
    scenario = sources.adjust(sources.read_source("swe_agent"), **machine)
    return machine | {name: _run(scenario, PerCore(), seeds, **rule) for name, rule in VARIANTS.items()}


def _replicas(scenario: Scenario) -> dict[str, Any]:
    size = (scenario.system.kv_tokens or KV_TOKENS[0]) // REPLICAS
    shared = sources.adjust(scenario, gpus=REPLICAS, kv_tokens=size)
    return {"least_busy": _run(shared, PerCore()), "sticky": _run(shared, _Sticky())}
