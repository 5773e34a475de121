"""`python -m agentsched.config.reference > docs/options.md` writes the reference page of the options."""

from agentsched.config.option_group import Declaration, OptionGroup, declarations
from agentsched.config.options import Options, ProfileOptions, ServiceOptions
from agentsched.config.plan_options import PlanOptions
from agentsched.config.policy_options import PolicyOptions
from agentsched.config.serve_options import ServeOptions
from agentsched.config.shared_options import LLM_CALLS, DvfsOptions, LoadOptions, PowerOptions
from agentsched.config.sim_options import LoadTable, SimulateOptions, SystemOptions
from agentsched.core.declarations import AppliesWhen

_TAKERS: dict[str, tuple[type[OptionGroup], ...]] = {
    "run": (LoadOptions, PolicyOptions, Options),
    "Runtime": (ServiceOptions,),
    "serve": (ServeOptions, PolicyOptions),
    "profile": (ProfileOptions,),
    "simulate": (SimulateOptions, PolicyOptions),
    "plan": (PlanOptions,),
    "[system]": (SystemOptions,),
    "[load]": (LoadTable,),
    "[policy]": (PolicyOptions,),
    "[power]": (DvfsOptions, PowerOptions),
}
_INTRODUCTION = """\
# Options

<!-- Generated from agentsched/config. To update: python -m agentsched.config.reference > docs/options.md -->

```sh
agentsched run chat --llm emulated --max-seqs 8    # ags.run(agent, inputs, llm="emulated", max_seqs=8)
agentsched simulate chat --max-seqs 8              # ags.simulate("chat", max_seqs=8)
```

An option has one name as a Python keyword and as a key of a scenario file. Its flag is that name with hyphens
and without a final `_s`, and a switch also has a `--no-` form. *Where* lists the commands and functions that
take it, and its table in a scenario. In `simulate` and `plan`, an option replaces the source's setting, and
the default applies only if the source has none. A keyword that is `None` counts as left out.

In `ags.run`, `ags.Runtime` and `ags.simulate`, a policy's options go on the policy, as in
`policy=ags.Comb(b_cap=4)`. The settings in `power` are keys of `[power]` themselves. A command's `--help`
also lists its inputs and outputs, and a workload's own flags.

An option that cannot apply is never ignored in silence. Either it is refused before anything starts, or the
run goes on with a note in its summary, which the command prints and the Python API also logs as a warning.
In a simulation, the options of the GPU, the KV cache, prefill and trimming need a request that calls the LLM.
"""


def page() -> str:
    sections: dict[str, dict[str, Declaration]] = {}
    for models in _TAKERS.values():
        for each in (each for model in models for each in declarations(model)):
            sections.setdefault(each.heading, {}).setdefault(each.name, each)
    lines = [_INTRODUCTION]
    for heading, found in sections.items():
        remarks = dict.fromkeys(each.remark for each in found.values())
        lines += [f"## {heading}\n", *(f"{remark}\n" for remark in remarks if remark)]
        lines += ["| Option | Where | Values | Default | Meaning |", "|---|---|---|---|---|"]
        lines += [*map(_row, found.values()), ""]
    return "\n".join(lines)


def _row(each: Declaration) -> str:
    takers = [name for name, models in _TAKERS.items() if any(issubclass(m, each.group) for m in models)]
    flag = "" if takers == ["Runtime"] else f"<br>`{each.flag}`"
    values = "on or off" if each.is_switch else ", ".join(each.choices) or str(each.bounds or "")
    marks = () if each.group is PolicyOptions else each.group.model_fields[each.name].metadata
    needs = [mark.needs for mark in marks if isinstance(mark, AppliesWhen) and mark is not LLM_CALLS]
    meaning = each.help + "".join(f". No effect without {text}" for text in needs)
    where = ", ".join(f"`{name}`" if name.startswith("[") else name for name in takers)
    cells = (f"`{each.name}`{flag}", where, values.removeprefix("a "), each.default_text or "", meaning)
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(page(), end="")
