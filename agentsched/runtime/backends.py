"""Makes the LLM back end that the options name."""

from agentsched.llm.backend import Backend
from agentsched.llm.emulated import EmulatedLlm
from agentsched.llm.hub import DEFAULT_MODEL
from agentsched.runtime.actors import Surroundings
from agentsched.runtime.local_llm import LocalLlm
from agentsched.runtime.options import Options


def make_backend(options: Options, surroundings: Surroundings) -> Backend:
    if options.backend == "emulated":
        server = options.server()
        return EmulatedLlm(server.profile, server.replicas)
    engine = {"attention": options.attention, "kv_tokens": options.kv_tokens, "max_seqs": options.max_seqs}
    engine = {name: value for name, value in engine.items() if value is not None}
    return LocalLlm(options.model or DEFAULT_MODEL, engine, options.budget, surroundings)
