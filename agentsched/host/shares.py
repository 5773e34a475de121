"""Divide a host's cores among its tenants. Each tenant computes the same result from the same claims."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heappush


@dataclass(frozen=True)
class CoreClaim:
    """One tenant's claim. `cpus` is a bit mask of its CPUs, and `cores` is what it would use if alone.

    `quotas` gives the cores of each control group above it that has a quota.
    """

    cpus: int
    cores: int
    demand: int
    quotas: Mapping[str, int]

    @property
    def reserved(self) -> int:
        """The cores that this tenant could use but reserves for other programs."""
        return max(0, min([self.cpus.bit_count(), *self.quotas.values()]) - self.cores)


@dataclass
class _Limit:
    members: list[int]
    left: int


def divide(claims: Sequence[CoreClaim]) -> list[int]:
    """Max-min fair core budgets: demands are met first, then spare cores are shared.

    Earlier claims win ties.
    """
    limits_of: list[list[_Limit]] = [[] for _ in claims]
    for limit in _limits(claims):
        for member in limit.members:
            limits_of[member].append(limit)
    budgets = [0] * len(claims)
    for wanted in ([min(claim.demand, claim.cores) for claim in claims], [claim.cores for claim in claims]):
        poorest = [(budget, tenant) for tenant, budget in enumerate(budgets)]
        heapify(poorest)
        while poorest:
            budget, tenant = heappop(poorest)
            if budget < wanted[tenant] and all(limit.left > 0 for limit in limits_of[tenant]):
                for limit in limits_of[tenant]:
                    limit.left -= 1
                budgets[tenant] += 1
                heappush(poorest, (budget + 1, tenant))
    return budgets


def _limits(claims: Sequence[CoreClaim]) -> Iterator[_Limit]:
    """The core limit of each CPU set and quota. A reservation counts only if all its tenants make it."""
    for cpus in _cpu_sets(claims):
        members = [tenant for tenant, claim in enumerate(claims) if not claim.cpus & ~cpus]
        owners = [claim for claim in claims if claim.cpus == cpus] or [claims[tenant] for tenant in members]
        yield _Limit(members, cpus.bit_count() - min(claim.reserved for claim in owners))
    for group, cores in {group: cores for claim in claims for group, cores in claim.quotas.items()}.items():
        members = [tenant for tenant, claim in enumerate(claims) if group in claim.quotas]
        yield _Limit(members, cores - min(claims[tenant].reserved for tenant in members))


def _cpu_sets(claims: Sequence[CoreClaim]) -> set[int]:
    """The CPU sets to limit: each tenant's, each overlapping pair's, and each chain of overlaps'."""
    own = {claim.cpus for claim in claims}
    chains: list[int] = []
    for cpus in own:
        joined = cpus | sum(chain for chain in chains if chain & cpus)
        chains = [*(chain for chain in chains if not chain & cpus), joined]
    return {one | other for one in own for other in own if one & other} | set(chains)
