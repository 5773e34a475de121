"""Opens a session. The modules that import Ray load only here, after the cluster's settings are in place."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from agentsched.config.options import Options
from agentsched.core.errors import InputError
from agentsched.features.power.runtime import power_hook

if TYPE_CHECKING:
    from agentsched.runtime.session import Session


@asynccontextmanager
async def open_session(options: Options) -> AsyncIterator["Session"]:
    from agentsched.runtime.ray.actors import ActorProcess
    from agentsched.runtime.ray.ray_instance import connect

    if ActorProcess.present:
        raise InputError(
            'a worker has imported a module that starts a run: put that under if __name__ == "__main__"'
        )

    power_hook.prepare(options)
    async with connect(options.address) as cluster, AsyncExitStack() as stack:
        from agentsched.runtime.nodes.membership import Membership, several_nodes
        from agentsched.runtime.session import Session

        membership = None
        if options.address is not None or (not cluster.private and several_nodes()):
            membership = Membership(options.cores, options.reserve_cores)
            stack.push_async_callback(membership.close)
            await membership.open()
        session = Session(options, dict(cluster.restore), membership)
        stack.push_async_callback(session.close)
        yield session
