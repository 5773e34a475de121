"""Opens a session. The modules that import Ray load only here, after the cluster's settings are in place."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from agentsched.core.errors import InputError
from agentsched.runtime import power
from agentsched.runtime.options import Options

if TYPE_CHECKING:
    from agentsched.runtime.session import Session


@asynccontextmanager
async def open_session(options: Options) -> AsyncIterator["Session"]:
    from agentsched.runtime.actors import Resident
    from agentsched.runtime.cluster import connect

    if Resident.present:
        raise InputError(
            'a worker has imported a module that starts a run: put that under if __name__ == "__main__"'
        )

    power.prepare(options)
    async with connect() as cluster:
        from agentsched.runtime.session import Session

        session = Session(options, dict(cluster.restore))
        try:
            yield session
        finally:
            await session.close()
