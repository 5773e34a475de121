"""Joins the rule for the KV cache to a simulated run."""

from agentsched.core.feedback import Watcher
from agentsched.core.kv.keeper import keeper_for
from agentsched.core.kv.shelf import Advice
from agentsched.core.scenario import System
from agentsched.gpu.fleet import Fleet
from agentsched.gpu.server import Server
from agentsched.sim.clock import Alarm, Clock


def fleet(system: System, server: Server) -> Fleet:
    return Fleet(server.profile, server.replicas, system.kv)


def keeper(system: System, advised: Fleet | None, clock: Clock, gpu_alarm: Alarm) -> Watcher | None:
    if advised is None:
        return None

    def advise(advice: Advice) -> None:
        advised.advise(clock.now_s, advice)
        gpu_alarm.set(advised.next_s())

    return keeper_for(system.kv, system.kv_core_wait, advise)
