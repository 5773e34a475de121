"""A control for `bench prediction`: an agent whose cost does not follow the machine's speed."""

import hashlib
import random
import time

import agentsched as ags
from agentsched.authoring import Workload


@ags.tool
def hash_for(cpu_s: float) -> str:
    digest, end_s = hashlib.sha256(), time.thread_time() + cpu_s
    while time.thread_time() < end_s:
        digest.update(bytes(65_536))
    return digest.hexdigest()


async def _steady(cpu_s: float) -> str:
    return await ags.generate(f"Comment on {await hash_for(cpu_s)}", max_tokens=32)


def _workload() -> Workload:
    rng = random.Random(0)
    return Workload(agent=_steady, inputs=[rng.uniform(0.15, 0.45) for _ in range(64)], kind="cpu")


agent = _workload()
