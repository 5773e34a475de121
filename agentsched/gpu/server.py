"""A profile with the user's limits applied, and how many replicas of it there are."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentsched.config.validation import checked
from agentsched.core.errors import InputError
from agentsched.gpu.profile import DEFAULT, GpuProfile, load_profile


@dataclass(frozen=True)
class Server:
    profile: GpuProfile
    replicas: int

    @classmethod
    def of(
        cls, gpu: str | Mapping[str, Any] | None, gpus: int | None, speed: float = 1.0, **limits: Any
    ) -> "Server":
        """`gpus` counts GPUs, not replicas. A limit that is None stays as the profile has it.

        `gpu` names a profile, or has its fields.
        """
        changes = {name: value for name, value in limits.items() if value is not None}
        profile = checked(GpuProfile, gpu) if isinstance(gpu, Mapping) else load_profile(gpu or DEFAULT)
        profile = dataclasses.replace(profile, **changes)
        if speed != 1:
            profile = dataclasses.replace(profile, step=profile.step.faster(speed))
        replicas, spare = divmod(gpus or profile.gpus, profile.gpus)
        if spare:
            raise InputError(
                f"a replica of {profile.name} takes {profile.gpus} GPUs, and {gpus} is no multiple of that"
            )
        return cls(profile, replicas)

    @property
    def held_cores(self) -> float:
        return self.replicas * self.profile.host_cores
