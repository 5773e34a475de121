"""The lease driver with clients that are not agents, and with no Ray."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import agentsched as ags
from agentsched.core.events import LlmLoad
from agentsched.core.policy import Setting
from agentsched.core.work import HOME, Call, Request
from agentsched.metrics.records import Memory
from agentsched.runtime.jobs import Outcome, SpanDraft
from agentsched.runtime.leases import LeaseDriver
from agentsched.runtime.lineage import Lineage


class Client:
    """Its owner is a bare future, as a connection's would be."""

    def __init__(self, driver, id, deadline_s=None):
        self.owner = asyncio.get_running_loop().create_future()
        self.request = Request(id, "client", "cpu", 0.0, deadline_s)
        self.lease = driver.open(self.request, lambda _: self.owner)
        driver.act()


class HeldJob:
    started = stopped = False

    def start(self, node, finished):
        self.started, self.end = True, lambda: finished(Outcome([SpanDraft("tool")], "value"))

    def stop(self):
        self.stopped = True


def one_at_a_time():
    memory, gauges = Memory(), SimpleNamespace(llm_load=LlmLoad)
    return LeaseDriver(ags.PerCore(n_max=1).build(Setting(1)), {HOME: 1}, gauges, [memory]), memory


def test_a_lease_closes_as_its_owner_ends():
    async def main():
        driver, memory = one_at_a_time()
        clients = [Client(driver, id) for id in range(3)]
        endings = [lambda owner: owner.set_result(7), lambda owner: owner.set_exception(OSError("gone"))]
        for client, end in zip(clients, [*endings, asyncio.Future.cancel], strict=True):
            assert [each for each in clients if each.request.state == "admitted"] == [client]
            end(client.owner)
            await client.lease.closed
        return [(record.status, record.output, record.error) for record in memory.requests]

    assert asyncio.run(main()) == [
        ("completed", 7, None),
        ("failed", None, "OSError: gone"),
        ("cancelled", None, "CancelledError"),
    ]


def test_a_dead_owners_slot_is_free_only_once_its_work_has_stopped():
    async def main():
        driver, memory = one_at_a_time()
        first, second, job = Client(driver, 0), Client(driver, 1), HeldJob()
        call = Call(driver.calls.next_id(), first.request, "tool", "make", 1)
        waiting = asyncio.create_task(driver.calls.perform(call, job, Lineage()))
        await asyncio.sleep(0)
        first.owner.cancel()
        await asyncio.wait([waiting])
        assert job.started and job.stopped and second.request.state == "waiting"
        job.end()
        assert second.request.state == "admitted"
        assert [(span.name, span.status) for span in memory.spans] == [("make", "cancelled")]

    asyncio.run(main())


def test_a_deadline_cancels_an_owner_and_rejects_a_client_that_still_waits():
    async def main():
        driver, _ = one_at_a_time()
        admitted, waiting = Client(driver, 0, deadline_s=0.02), Client(driver, 1, deadline_s=0.01)
        await asyncio.gather(admitted.lease.closed, waiting.lease.closed)
        assert admitted.owner.cancelled() and isinstance(admitted.lease.error, TimeoutError)
        assert isinstance(waiting.lease.error, ags.Rejected)

    asyncio.run(main())


def test_it_loads_nothing_of_ray():
    code = "import sys, agentsched.runtime.leases; print([m for m in sys.modules if 'ray' in m.split('.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
