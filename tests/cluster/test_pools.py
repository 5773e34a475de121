"""Pools and nodes at awkward moments, which a real cluster gives only by chance. No Ray is started."""

import asyncio
import importlib
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock

import psutil
import pytest

import agentsched as ags
from agentsched.config.options import Options
from agentsched.host.processes.process_monitor import WatchedProcess, new_mark
from agentsched.runtime.machine import Machine
from agentsched.runtime.nodes import remote_node as node_module
from agentsched.runtime.nodes.manifest import manifest
from agentsched.runtime.nodes.node import LocalNode, NodeLost, NodeSet
from agentsched.runtime.nodes.node_agent import NodeAgent
from agentsched.runtime.nodes.remote_node import RemoteNode
from agentsched.runtime.orders import Order, RunPlan
from agentsched.runtime.pools import pool_set as pools_module
from agentsched.runtime.pools import worker_pool as pool_module
from agentsched.runtime.pools.pool_set import Pools
from agentsched.runtime.ray.actors import ProcessEnvironment
from agentsched.runtime.session import Session
from agentsched.scenario.arrivals import Load

ONE_EACH = SimpleNamespace(tool_calls=lambda requests, threads: 1, tool_threads=1)


class Failing(LocalNode):
    """No worker starts on it."""

    gone = False

    def __init__(self, dies=False):
        super().__init__(1, ProcessEnvironment({}, [], None, "/"))
        self.dies = dies

    async def prepare(self, tools):
        self.gone = self.dies
        raise NodeLost if self.dies else ags.InputError("its set-up failed")


class Owner:
    def __init__(self):
        self.events = asyncio.Queue()

    def resized(self, pool):
        self.events.put_nowait("resized")

    def broken(self, pool, error):
        self.events.put_nowait(str(error))


def pools_on(*sites, home_refusal=None):
    machine = Machine(
        SimpleNamespace(live=list(sites), is_cluster=True, home_refusal=home_refusal), None, None
    )
    return Pools(machine, owner := Owner()), owner.events


def test_calls_fail_once_every_node_has_refused_however_slowly(monkeypatch):
    monkeypatch.setattr(pool_module, "_BARRED_S", 0.0)

    async def main():
        pools, events = pools_on(*(sites := [Failing(), Failing()]))
        pool = pools.of(ags.tool(abs))
        for site, expected in zip(sites * 2, ["resized", "its set-up failed"] * 2, strict=True):
            pool.spawn(site)
            assert await events.get() == expected

    asyncio.run(main())


def test_stranded_calls_are_woken_when_a_node_may_be_tried_again(monkeypatch):
    monkeypatch.setattr(pools_module, "NO_NODE_S", 0.0)

    async def main():
        pools, events = pools_on(Failing())
        pools.strand(pools.of(ags.tool(abs)))
        assert await asyncio.wait_for(events.get(), 10) == "resized"

    asyncio.run(main())


def test_the_last_node_dying_in_the_warm_up_does_not_end_the_run():
    async def main():
        pools, events = pools_on(site := Failing(dies=True))
        await pools.warm([ags.tool(abs)], ONE_EACH, 1)
        assert site.gone and events.empty()

    asyncio.run(main())


def test_nor_does_it_if_the_workers_death_is_heard_of_first():
    death = ags.InputError("its process died")

    class Dying(Failing):
        prepare = LocalNode.prepare

        def actor(self, remote_class, **options):
            return SimpleNamespace(settle=AsyncMock(side_effect=death), kill=AsyncMock())

        async def probe(self):
            self.gone = True

    async def main():
        pools, events = pools_on(site := Dying())
        await pools.warm([ags.tool(abs)], ONE_EACH, 1)
        assert site.gone and events.empty()

    asyncio.run(main())


def test_a_node_that_joins_as_a_policy_ends_gets_no_workers():
    async def main():
        pools, _ = pools_on()
        await pools.warm([ags.tool(abs)], ONE_EACH, 1)
        await pools.close()
        pools._machine.nodes.live.append(site := Failing(dies=True))
        pools.joined()
        await asyncio.sleep(0.01)
        assert not site.gone

    asyncio.run(main())


def test_a_tool_for_the_driver_is_refused_at_once_if_its_node_was_left_out():
    pools, _ = pools_on(Failing(), home_refusal="It has no core.")
    with pytest.raises(ags.InputError, match=r"abs has to run on this machine\. It has no core"):
        pools.of(ags.tool(abs, on_driver=True))


def test_a_new_tool_gets_workers_that_have_the_modules_imported_since(tmp_path, monkeypatch):
    (tmp_path / "zz_later_cell.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    pools, _ = pools_on(Failing())
    first = pools.of(old := ags.tool(abs))
    assert pools.of(ags.tool(round)) is first
    importlib.import_module("zz_later_cell")
    try:
        assert pools.of(ags.tool(len)) is not first and pools.of(old) is first
    finally:
        del sys.modules["zz_later_cell"]


def test_a_policy_that_began_with_other_cores_says_so():
    async def main():
        session = Session(Options.of({"llm": "emulated"}), NodeSet(node := Failing()), node)
        plan = RunPlan([Order(asyncio.sleep, 0, "nap", "cpu")], Load(None, None, 0), [], False)
        first, cores = await session.run(ags.Fcfs(), plan), session.machine.cores
        node.cores += 2
        second = await session.run(ags.Fcfs(), plan)
        await session.close()
        assert not [note for note in first.summary["notes"] if "came or went" in note]
        assert f"the cores were {cores + 2} and not {cores}." in " ".join(second.summary["notes"])

    asyncio.run(main())


@pytest.fixture
def agent(monkeypatch):
    """Any `RemoteNode` talks to this one, in this process."""
    agent = NodeAgent()

    async def answer(self, method, arguments):
        return getattr(agent, method)(*arguments)

    monkeypatch.setattr(node_module, "ActorHandle", lambda *_, **__: None)
    monkeypatch.setattr(RemoteNode, "_answer", answer)
    monkeypatch.setattr(RemoteNode, "_pinned", False, raising=False)
    yield agent
    agent.close()


def test_workers_that_start_together_share_a_look_and_the_drivers_node_needs_no_copies(
    agent, tmp_path, monkeypatch
):
    (log := tmp_path / "log").touch()
    tool = ags.tool(abs, files=[log])

    def look(tools):
        needed = manifest(tools)
        log.write_text(log.read_text() + "x")
        return needed

    monkeypatch.setattr(node_module, "manifest", look)

    async def main():
        node = RemoteNode("id", "here", home=True)
        together = await asyncio.gather(*(node.prepare({tool}) for _ in range(5)))
        assert log.read_text() == "x"
        later = await node.prepare({tool})
        assert log.read_text() == "xx"
        assert {each.cwd for each in (*together, later)} == {psutil.Process().cwd()}

    asyncio.run(main())


def test_a_beat_tells_of_a_worker_that_died_while_idle(agent):
    with subprocess.Popen(["cat"], stdin=-1) as worker:
        agent.watch(ward := WatchedProcess(worker.pid, new_mark()))
        assert agent.beat(0, [0])[0] == set()
    assert agent.beat(0, [0])[0] == {ward.mark}
    agent.end(worker.pid, 0.0, ward.mark, idle=True)
    assert agent.beat(0, [0])[0] == set()
