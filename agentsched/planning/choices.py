"""The settings of a policy that are worth trying on given hardware."""

from agentsched import policies
from agentsched.core.policy import N_MAX, Policy
from agentsched.planning.question import SystemChoice
from agentsched.planning.traffic import Traffic


def settings(policy: Policy | str, point: SystemChoice, traffic: Traffic) -> list[Policy]:
    """The policy with each set of caps to try, nearest to the defaults first. A user's cap is kept."""
    if not isinstance(policy, str):
        return [policy]
    fixed, present = traffic.question.caps, traffic.present(point.rate)
    # Random arrivals and bursts need more slots than the mean rate does.
    most = present if point.rate is None else (2 if traffic.steady else 8) * present
    cap_sets: list[dict[str, int]] = [{}]
    if policy in ("fcfs", "per-core"):
        cap_sets = [{"n_max": cap} for cap in _caps_to_try(N_MAX, 4, _slots(point, traffic), most)]
    elif policy in ("comb", "microbatch", "mas"):
        # MAS has half as many slots again in its shared pool.
        least = _slots(point, traffic, "cpu") / 1.5 if policy == "mas" else _slots(point, traffic)
        cores = traffic.question.nodes * point.cores
        for cap in sorted(_caps_to_try(cores, 2, least, most), key=lambda cap: cap != 2 * cores):
            needed = cap + cap // 2 + present
            cap_sets.append({"b_cap": cap} | ({"n_max": needed} if needed > N_MAX else {}))
        del cap_sets[0]
    made = (policies.resolve(policy, **{**caps, **fixed}) for caps in cap_sets)
    return list({repr(each): each for each in made}.values())


def _caps_to_try(first: int, factor: int, least: float, most: int) -> list[int]:
    """The caps to try, from the smallest that could carry the load to the first that would rarely bind."""
    while first < min(least, most):
        first *= factor
    caps = [first]
    while caps[-1] < most:
        caps.append(caps[-1] * factor)
    return caps


def _slots(point: SystemChoice, traffic: Traffic, kind: str | None = None) -> float:
    """The fewest requests in service that can sustain the rate at unloaded latency, by Little's law."""
    if point.rate is None or not traffic.lasts():
        return 0.0
    names = {entry.name for entry in traffic.question.scenario.classes if kind in (None, entry.kind)}
    return point.rate * sum(
        traffic.shares.get(name, 0.0) * float(figures["latency_s"]["total"]["mean"] or 0.0)
        for name, figures in traffic.alone.summary["classes"].items()
        if name in names
    )
