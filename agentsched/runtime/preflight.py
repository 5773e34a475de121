"""The checks of a real run's options that read a URL, a file or the host. They come before anything slow."""

from collections.abc import Mapping
from typing import Any, TypeVar

from agentsched.config.options import Options
from agentsched.features.kv import check_rule
from agentsched.features.power.runtime import throttle
from agentsched.features.speculation.runtime.pattern_file import first_patterns
from agentsched.gpu.prefill_forecast import size_of
from agentsched.host.root import host_root
from agentsched.llm.remote.endpoint import parse_endpoints
from agentsched.runtime import backends
from agentsched.runtime.ray.address import split_address

T = TypeVar("T", bound=Options)


def checked_options(model: type[T], keywords: Mapping[str, Any]) -> T:
    options = model.of(keywords)
    if options.backend == "emulated":
        profile = backends.emulated_server(options).profile
        check_rule(options.kv, profile.prefix_cache)
        if options.prefill != "gpu":
            size_of(profile)
    elif options.backend == "http":
        for server in parse_endpoints("llm", str(options.llm)):
            backends.server_key(options, server)
    if options.fallback == "http":
        for server in parse_endpoints("fallback_llm", str(options.fallback_llm)):
            backends.fallback_key(options, server)
    if options.address is not None:
        split_address(options.address)
    if options.dvfs_write and options.address is None:  # A cluster's nodes are checked as they are opened.
        throttle.check(host_root(), options.cpus())
    first_patterns(options)
    return options
