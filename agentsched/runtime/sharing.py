"""Keeps a long-lived driver within its share of a host that has other tenants."""

import asyncio
from collections import deque
from typing import TYPE_CHECKING

from agentsched.config.options import Options
from agentsched.host.tenancy import Tenancy

if TYPE_CHECKING:
    from agentsched.runtime.driver import Driver
    from agentsched.runtime.machine import Machine
    from agentsched.runtime.nodes.sharing import NodeSharing
    from agentsched.runtime.sites import Site

_TICK_S = 0.2
_REMEMBERED_TICKS = 5
"""The demand is the highest of these, or cores would change hands in every gap between two calls."""
IDLE_WORKER_S = 60.0


class Sharing:
    """Make it before Ray starts, so that processes which start together know of each other when they warm.

    Until `follow` it wants all the cores, which gets it an even share.
    """

    def __init__(self, options: Options) -> None:
        self._cores = options.budget
        self._tenancy = Tenancy(options.cpus(), self._cores)
        self._tenancy.share(self._cores)
        self._demands: deque[int] = deque(maxlen=_REMEMBERED_TICKS)
        self._site: Site | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def tenants(self) -> int:
        return self._tenancy.tenants

    async def begin(self, driver: "Driver", machine: "Machine") -> "Sharing | NodeSharing":
        """Returns itself, or on a cluster what takes its place."""
        if machine.cluster is None:
            self._driver, self._site = driver, machine.sites[0]
            self._ask_for(self._cores)
            return self
        from agentsched.runtime.nodes.sharing import NodeSharing

        self.close()
        await (sharing := NodeSharing(machine.cluster, driver)).begin()
        return sharing

    def follow(self) -> None:
        """From now on, ask for what the driver could use."""
        self._timer = asyncio.get_running_loop().call_later(_TICK_S, self.follow)
        driver = self._driver
        engine = self._cores if driver.power.llm_on_cpu() else 1
        self._demands.append(driver.scheduler.wanted_cores(self._cores, engine))
        self._ask_for(max(self._demands))
        if (site := self._site) is not None and site.tenants > 1:
            driver.calls.pools.trim(site, max(site.cores, self._cores // site.tenants), IDLE_WORKER_S)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._site is not None:
            self._site.cores = self._cores  # A summary's utilisation is of the whole machine.
        self._tenancy.close()

    def _ask_for(self, demand: int) -> None:
        site, tenancy = self._site, self._tenancy
        assert site is not None
        cores = tenancy.share(demand)
        if (cores, tenancy.tenants, tenancy.borrowed) != (site.cores, site.tenants, site.borrowed):
            site.cores, site.tenants, site.borrowed = cores, tenancy.tenants, tenancy.borrowed
            self._driver.scheduler.resources.set_cores(cores)
            self._driver.act()
