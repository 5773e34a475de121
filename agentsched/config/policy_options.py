"""The options that the policies declare on their own classes, as one group."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainValidator, create_model

from agentsched import policies
from agentsched.config.option_group import OptionGroup, no_effect_notes
from agentsched.core.declarations import AppliesWhen
from agentsched.core.policy import Policy


def _field(cls: Any, name: str) -> tuple[Any, Any]:
    """The policy's own constructor checks the value."""
    check = PlainValidator(lambda value: getattr(cls(**{name: value}), name))
    return Annotated[policies.options_of(cls)[name], check], getattr(cls, name)


if TYPE_CHECKING:

    class PolicyOptions(OptionGroup): ...

else:
    PolicyOptions = create_model(
        "PolicyOptions",
        __base__=OptionGroup,
        __doc__="Policies.\n\nEach goes to those of the chosen policies that have it.",
        **{name: _field(cls, name) for cls in policies.known().values() for name in policies.options_of(cls)},
    )


def policy_notes(chosen: Sequence[Policy], given: Mapping[str, Any] | None = None) -> list[str]:
    """A note for each option, `given` or set on a policy, that affects none of the `chosen`."""
    unmet = {}
    for name, field in PolicyOptions.model_fields.items():
        having = [policy for policy in chosen if name in policies.options_of(type(policy))]
        set_on = [policy for policy in having if getattr(policy, name) != field.default]
        if set_on and all(needs := [_unmet_need(policy, name) for policy in set_on]):
            unmet[name] = needs[0]
        elif not set_on and (given or {}).get(name, field.default) != field.default:
            lacking = ", ".join(policy.name for policy in chosen)
            cause = "a policy object is taken as it is" if having else f"it is not an option of {lacking}"
            unmet[name] = f"--policy {' or '.join(policies.taking(name))}: {cause}"
    return no_effect_notes(unmet)


def _unmet_need(policy: Policy, name: str) -> str:
    marks = policies.options_of(type(policy))[name].__metadata__
    return next((mark.needs for mark in marks if isinstance(mark, AppliesWhen) and not mark.test(policy)), "")
