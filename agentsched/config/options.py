"""The settings of real execution that do not depend on the policy, checked before anything starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict

from agentsched.core.errors import InputError, check_amount, check_count, check_keywords, unknown
from agentsched.features.kv import KvRule, check_rule
from agentsched.features.power.governors import Governor, governor_for
from agentsched.features.power.power_model import PowerModel
from agentsched.features.power.runtime import throttle
from agentsched.features.prefill.routing import Mode, PrefillLimits
from agentsched.features.speculation.patterns import Patterns
from agentsched.features.speculation.runtime.pattern_file import read_patterns
from agentsched.gpu.prefill_forecast import size_of
from agentsched.gpu.server import Server
from agentsched.host.cores import allowed_cpus, usable_cores
from agentsched.host.root import host_root
from agentsched.llm.remote import endpoint, keys
from agentsched.runtime.ray.address import split_address

_NEED_A_SERVER = ("llm_timeout_s", "llm_retries")
_NEED_A_FALLBACK = ("fallback_model", "fallback_api_key_env", "fallback_cap", "fallback_after_s")


class OptionNames(TypedDict, total=False):
    """The keywords that `run` and `Runtime` pass on to `Options`."""

    llm: str | None
    model: str | None
    gpu: str | None
    gpus: int | None
    cores: int | None
    reserve_cores: int
    max_workers: int | None
    address: str | None
    attention: Literal["agentsched", "sdpa"]
    kv_tokens: int | None
    max_seqs: int | None
    prefix_cache: bool | None
    kv: KvRule
    kv_core_wait: bool | None
    prefill: Mode
    prefill_cap: int | None
    prefill_threads: int | None
    speculate: bool
    speculate_from: str | os.PathLike[str] | None
    dvfs: str | Governor
    dvfs_target_s: float | None
    dvfs_write: bool
    power: Mapping[str, float] | None
    api_key_env: str | None
    llm_timeout_s: float | None
    llm_retries: int | None
    fallback_llm: str | None
    fallback_model: str | None
    fallback_api_key_env: str | None
    fallback_cap: int | None
    fallback_after_s: float | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """With `llm` and `model` both None, the embedded engine is loaded only if an agent needs it."""

    llm: str | None = field(default=None, repr=False)  # A URL may hold a password.
    model: str | None = None
    gpu: str | None = None
    gpus: int | None = None
    cores: int | None = None
    reserve_cores: int = 0
    max_workers: int | None = None
    address: str | None = None
    attention: Literal["agentsched", "sdpa"] = "agentsched"
    kv_tokens: int | None = None
    max_seqs: int | None = None
    prefix_cache: bool | None = None
    kv: KvRule = "lru"
    kv_core_wait: bool | None = None
    prefill: Mode = "gpu"
    prefill_cap: int | None = None
    prefill_threads: int | None = None
    speculate: bool | None = None
    speculate_from: str | os.PathLike[str] | None = None
    dvfs: str | Governor = "off"
    dvfs_target_s: float | None = None
    dvfs_write: bool = False
    power: Mapping[str, float] | None = None
    api_key_env: str | None = None
    llm_timeout_s: float | None = None
    llm_retries: int | None = None
    fallback_llm: str | None = field(default=None, repr=False)
    fallback_model: str | None = None
    fallback_api_key_env: str | None = None
    fallback_cap: int | None = None
    fallback_after_s: float | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        if caps := [name for name in keywords if name.startswith(("b_cap", "e_cap", "n_max", "overlap"))]:
            raise InputError(f"{caps[0]} is an option of the policy: pass one such as policy=Comb(b_cap=4)")
        check_keywords(keywords, (field.name for field in fields(cls)))
        return cls(**keywords)

    def __post_init__(self) -> None:
        for option in ("cores", "max_workers", "kv_tokens", "max_seqs", "gpus", "fallback_cap"):
            check_count(option, getattr(self, option))
        check_count("reserve_cores", self.reserve_cores, minimum=0)
        if self.backend == "emulated":
            self.server()
        elif self.backend == "local" and self.llm not in (None, "local"):
            raise _not_an_llm("llm", str(self.llm), ["local", "emulated"])
        elif self.gpu is not None or self.gpus is not None:
            raise InputError("gpu and gpus describe a modelled GPU: add --llm emulated")
        self._check_servers()
        if self.attention not in ("agentsched", "sdpa"):
            raise unknown("attention", str(self.attention), ["agentsched", "sdpa"])
        if self.address is not None:
            split_address(self.address)
            self.check_for_cluster()
        elif self.cores is not None and self.cores > usable_cores():
            raise InputError(f"cores is {self.cores}, but this process can use only {usable_cores()}")
        if self.budget < 1:
            raise InputError(f"reserve_cores is {self.reserve_cores}, which leaves no core for the tools")
        self._check_kv()
        self._check_prefill()
        self._check_power()
        self.patterns()
        if self.fallback == "local" and self.fallback_model is None:
            raise InputError(
                "--fallback-llm local needs --fallback-model: the Hugging Face name or the folder "
                "of the model that is to answer in the server's place"
            )

    @property
    def backend(self) -> Literal["local", "emulated", "http"]:
        if endpoint.is_url(str(self.llm)):
            return "http"
        return "emulated" if str(self.llm).partition(":")[0] == "emulated" else "local"

    @property
    def fallback(self) -> Literal["local", "http"] | None:
        if self.fallback_llm is None:
            return None
        return "http" if endpoint.is_url(str(self.fallback_llm)) else "local"

    def key(self, server: endpoint.Endpoint) -> keys.Key | None:
        return keys.key_for(server, "api_key_env", self.api_key_env)

    def fallback_key(self, server: endpoint.Endpoint) -> keys.Key | None:
        """Never the first server's by default: the fallback may belong to someone else."""
        return keys.key_for(server, "fallback_api_key_env", self.fallback_api_key_env, keys.FALLBACK_VARIABLE)

    @property
    def profile(self) -> str | None:
        """The emulated GPU, as the user named it."""
        return (self.backend == "emulated" and str(self.llm).partition(":")[2]) or self.gpu

    def server(self) -> Server:
        if self.gpu not in (None, self.profile):
            raise InputError(f"llm names the profile {self.profile}, and gpu names {self.gpu}: give one")
        limits = {name: getattr(self, name) for name in ("max_seqs", "kv_tokens", "prefix_cache")}
        return Server.of(self.profile, self.gpus, **limits)

    @property
    def budget(self) -> int:
        """The cores that the scheduler shares out on this machine."""
        if self.address is not None:
            return max(1, min(self.cores or usable_cores(), usable_cores()) - self.reserve_cores)
        return (self.cores or usable_cores()) - self.reserve_cores

    def cpus(self) -> list[int]:
        """Those that the workers run on."""
        return allowed_cpus()[: self.cores]

    def patterns(self) -> Patterns | None:
        """What speculation starts from, or None if it is off."""
        if not isinstance(self.speculate, bool | None):
            raise InputError(
                f"speculate must be True or False, not {self.speculate!r:.40}: a path is speculate_from"
            )
        if self.speculate_from is None:
            return Patterns() if self.speculate else None
        if not isinstance(self.speculate_from, str | os.PathLike):
            raise InputError(f"speculate_from must be a path, not {self.speculate_from!r:.40}")
        return None if self.speculate is False else read_patterns(self.speculate_from)

    def placement(self) -> PrefillLimits:
        return PrefillLimits.of(self.prefill, self.budget, self.prefill_cap, self.prefill_threads)

    def check_for_cluster(self) -> None:
        """These signal a worker, share its memory or set its clock, which needs it on this machine."""
        speculates = self.speculate or (self.speculate is None and self.speculate_from is not None)
        used = {"speculate": speculates, "prefill": self.prefill != "gpu", "dvfs": self.dvfs != "off"}
        for option in filter(used.get, used):
            raise InputError(f"{option} works on one machine, and not on a Ray cluster: leave it out")

    def _check_kv(self) -> None:
        for option in ("prefix_cache", "kv_core_wait"):
            if not isinstance(value := getattr(self, option), bool | None):
                raise InputError(f"{option} must be True or False, not {value!r:.40}")
        emulated = self.backend == "emulated"
        check_rule(
            self.kv, self.server().profile.prefix_cache if emulated else self.prefix_cache is not False
        )
        if self.kv != "ttl":
            self._refuse(["kv_core_wait"], "--kv ttl")
        if self.kv != "lru" and self.backend == "http":
            raise InputError(
                f"kv {self.kv} decides what the engine evicts, and an HTTP server decides that itself: "
                "leave out --kv, or use --llm local or emulated. --policy auto works with any server's cache"
            )
        if self.kv != "lru" and self.fallback is not None:
            raise InputError(f"kv {self.kv} manages the cache of one back end: leave out --fallback-llm")

    def _check_prefill(self) -> None:
        if self.placement().mode == "gpu":
            self._refuse(["prefill_cap", "prefill_threads"], "--prefill cpu or auto")
        elif "http" in (self.backend, self.fallback):
            raise InputError(
                f"prefill {self.prefill} hands a KV cache to the engine, and an HTTP server cannot take one: "
                "use --prefill gpu, or --llm local"
            )
        elif self.fallback is not None:
            raise InputError(
                f"prefill {self.prefill} makes a KV cache for one model: leave out --fallback-llm"
            )
        elif self.backend == "emulated":
            size_of(self.server().profile)

    def _check_power(self) -> None:
        PowerModel().changed(self.power)
        governor = governor_for(self.dvfs, self.dvfs_target_s)
        if not isinstance(self.dvfs_write, bool):
            raise InputError(f"dvfs_write must be True or False, not {self.dvfs_write!r:.40}")
        if self.dvfs_write:
            if governor is None:
                raise InputError("dvfs_write has no effect without --dvfs phase, slack or a governor")
            throttle.check(host_root(), self.cpus())

    def _check_servers(self) -> None:
        check_amount("llm_timeout_s", self.llm_timeout_s)
        check_amount("fallback_after_s", self.fallback_after_s)
        check_count("llm_retries", self.llm_retries, minimum=0)
        if self.backend == "http":
            for server in endpoint.parse_endpoints("llm", str(self.llm)):
                self.key(server)
        else:
            self._refuse(["api_key_env"], "--llm URL")
        if self.fallback == "http":
            for server in endpoint.parse_endpoints("fallback_llm", str(self.fallback_llm)):
                self.fallback_key(server)
        elif self.fallback is None:
            self._refuse(_NEED_A_FALLBACK, "--fallback-llm")
        elif self.fallback_llm != "local":
            raise _not_an_llm("fallback_llm", str(self.fallback_llm), ["local"])
        else:
            self._refuse(["fallback_api_key_env"], "--fallback-llm URL")
        if self.backend == "local":
            self._refuse(["fallback_llm"], "--llm URL")
        if "http" not in (self.backend, self.fallback):
            self._refuse(_NEED_A_SERVER, "--llm URL")
        if self.backend == "http" and self.fallback != "local":
            self._refuse(
                ["kv_tokens", "max_seqs", "prefix_cache"], "the embedded engine: a server has its own setting"
            )

    def _refuse(self, options: Sequence[str], needed: str) -> None:
        for option in options:
            if getattr(self, option) is not None:
                raise InputError(f"{option} has no effect without {needed}")


def _not_an_llm(option: str, value: str, known: Sequence[str]) -> InputError:
    """Only a plain word is repeated, since a mistyped URL may hold a password."""
    if value.isalpha():
        return unknown(option, value, [*known, "http://HOST:PORT/v1"])
    return InputError(f"{option} must be {', '.join(known)} or a URL that begins with http:// or https://")
