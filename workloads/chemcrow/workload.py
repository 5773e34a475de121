"""The agent: what the model is told, what it may call, and the script that stands in for its choices."""

from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any, Literal

import agentsched as ags
from agentsched.authoring import Workload

from ..tool_loop import Action, LoopCall, Scripted, ToolLoop, mode_notes
from . import molecule_tools
from .molecules import SETS

_SYSTEM = "You are a chemist. Get every figure from the tools, then answer in one or two sentences."
_TASK = "Find the lowest-energy conformer of {}, its descriptors, and the known drugs that are most like it."
_SMILES = {"smiles": "the molecule, as SMILES"}


def _actions(conformers: int) -> list[Action]:
    embed = partial(molecule_tools.conformers, count=conformers)
    return [
        Action("conformers", "Generate 3D conformers and minimise their energy.", _SMILES, embed),
        Action(
            "descriptors",
            "Compute the formula, weight, logP and the like.",
            _SMILES,
            molecule_tools.descriptors,
        ),
        Action("similarity", "Find the most similar known drugs.", _SMILES, molecule_tools.similarity),
    ]


def load(
    *,
    molecules: Annotated[Literal["heavy", "medium"], "the size of the built-in molecules"] = "heavy",
    conformers: Annotated[int, "how many conformers to try for a molecule"] = molecule_tools.CONFORMERS,
    max_tokens: Annotated[int, "the most tokens in an answer"] = 32,
    scripted: Scripted = True,
) -> Workload:
    """Study each molecule, given as SMILES, with RDKit's conformers, descriptors and similarity."""
    if find_spec("rdkit") is None:
        raise ags.InputError('chemcrow needs RDKit: pip install ".[chem]"')
    if molecules not in SETS:
        raise ags.InputError(f"--molecules must be heavy or medium, not {molecules!r}")
    if conformers < 1:
        raise ags.InputError(f"--conformers must be at least 1, not {conformers}")
    if max_tokens < 1:
        raise ags.InputError(f"--max-tokens must be at least 1, not {max_tokens}")
    loop = ToolLoop(system=_SYSTEM, actions=_actions(conformers), answer_tokens=max_tokens)
    molecule_tools.parse("C")  # Imports RDKit now, not during the first request.

    async def chemcrow(smiles: str) -> dict[str, Any]:
        # A model that was told of a bad SMILES would apologise, and the request would count as a success.
        molecule_tools.parse(smiles)
        # One call a turn: workers are warmed for one call of each request, and a second would wait for one.
        script = [[LoopCall(action.name, {"smiles": smiles})] for action in loop.actions]
        transcript = await loop.run(_TASK.format(smiles), script if scripted else None)
        return transcript.as_dict()

    return Workload(
        agent=chemcrow,
        inputs=list(SETS[molecules].values()),
        kind="cpu",
        tools=[molecule_tools.conformers, molecule_tools.descriptors, molecule_tools.similarity],
        notes=mode_notes("chemcrow", scripted),
        settings={
            "molecules": molecules,
            "conformers": conformers,
            "max_tokens": max_tokens,
            "scripted": scripted,
        },
    )
