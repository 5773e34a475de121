"""Joins the rule for the KV cache to a simulated run."""

from agentsched.core.events import Observer
from agentsched.features.kv.eviction import Advice
from agentsched.features.kv.observers import observer_for
from agentsched.gpu.fleet import Fleet
from agentsched.gpu.server import Server
from agentsched.scenario.definition import System
from agentsched.sim.clock import Alarm, SimClock


def fleet(system: System, server: Server) -> Fleet:
    return Fleet(server.profile, server.replicas, system.kv)


def keeper(system: System, advised: Fleet | None, clock: SimClock, gpu_alarm: Alarm) -> Observer | None:
    if advised is None:
        return None

    def advise(advice: Advice) -> None:
        advised.advise(clock.now_s, advice)
        gpu_alarm.set(advised.next_s())

    return observer_for(system.kv, system.kv_core_wait, advise)
