"""The RDKit tools. Each takes a SMILES and returns a small dict that depends on the molecule alone."""

from typing import Any

import agentsched as ags

from .molecules import LIBRARY

CONFORMERS = 16
MAX_SMILES_CHARS = 1000
"""The agent parses its input on the event loop, so that must stay quick."""

_SEED = 7
_MAX_STEPS = 2000
_NEIGHBOURS = 3


def parse(smiles: str) -> Any:
    """The molecule, or an `InputError` that says what is wrong. A name may follow, as in a .smi file."""
    from rdkit import Chem, rdBase

    def invalid(reason: str) -> ags.InputError:
        return ags.InputError(f"invalid SMILES {repr(smiles)[:80]}: {reason}")

    if not isinstance(smiles, str) or not smiles.strip():
        raise invalid("it must be text that is not empty")
    code = smiles.split()[0]
    if len(code) > MAX_SMILES_CHARS:
        raise invalid(f"it is longer than {MAX_SMILES_CHARS} characters")
    if not (code.isascii() and code.isprintable()):  # RDKit would drop some, and read another molecule.
        raise invalid("it holds characters that SMILES does not use")
    with rdBase.BlockLogs(), rdBase.CaptureErrorLog() as log:
        molecule = Chem.MolFromSmiles(code)
    if molecule is None:
        # A line of the log is "[12:00:00] SMILES Parse Error: unclosed ring for input: 'C1'".
        line = log.messages.partition("\n")[0].partition("] ")[2].removeprefix("SMILES Parse Error: ")
        raise invalid(line.split(" for input")[0].split(" while parsing")[0] or "RDKit cannot read it")
    return molecule


class Lab:
    """A worker's state. All three tools name it as their set-up, and so share one pool of workers."""

    def __init__(self) -> None:
        from rdkit.Chem import rdFingerprintGenerator

        self.fingerprint = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048).GetFingerprint
        self.library = {name: self.fingerprint(parse(smiles)) for name, smiles in LIBRARY.items()}
        # RDKit builds its tables of torsions and parameters at their first use.
        conformers.function(self, "CCO", 1)
        descriptors.function(self, "CCO")


@ags.tool(setup=Lab, idempotent=True, effects="none")
def conformers(lab: Lab, smiles: str, count: int = CONFORMERS) -> dict[str, Any]:
    """Embed conformers with ETKDG and minimise each with MMFF94, or with UFF where that lacks an atom."""
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdDistGeom, rdForceFieldHelpers

    # The embedding depends on the order of the atoms, which the canonical form fixes.
    molecule = Chem.AddHs(Chem.MolFromSmiles(Chem.MolToSmiles(parse(smiles))))
    with rdBase.BlockLogs():
        if len(fragments := Chem.GetMolFrags(molecule, asMols=True)) > 1:
            molecule = max(fragments, key=lambda part: part.GetNumHeavyAtoms())  # Parts would overlap in 3D.
        if rdForceFieldHelpers.MMFFHasAllMoleculeParams(Chem.Mol(molecule)):
            force_field, minimise = "MMFF94", rdForceFieldHelpers.MMFFOptimizeMoleculeConfs
        elif rdForceFieldHelpers.UFFHasAllMoleculeParams(molecule):
            force_field, minimise = "UFF", rdForceFieldHelpers.UFFOptimizeMoleculeConfs
        else:
            raise ags.InputError(f"neither MMFF94 nor UFF has parameters for every atom of {smiles!r}")
        options = rdDistGeom.ETKDGv3()
        options.randomSeed = _SEED
        if not rdDistGeom.EmbedMultipleConfs(molecule, count, options):
            options.useRandomCoords = True  # Slower, but it copes with large and floppy molecules.
            if not rdDistGeom.EmbedMultipleConfs(molecule, count, options):
                raise ags.InputError(f"no 3D structure satisfies the bonds and stereocentres of {smiles!r}")
        unfinished, energies = zip(*minimise(molecule, maxIters=_MAX_STEPS), strict=True)
    return {
        "force_field": force_field,
        "conformers": len(energies),
        "converged": unfinished.count(0),
        "lowest_kcal_mol": round(min(energies), 2),
        "highest_kcal_mol": round(max(energies), 2),
    }


@ags.tool(setup=Lab, idempotent=True, effects="none")
def descriptors(lab: Lab, smiles: str) -> dict[str, Any]:
    """The formula, and the usual figures of drug-likeness."""
    from rdkit.Chem import Descriptors, rdMolDescriptors

    molecule = parse(smiles)
    return {
        "formula": rdMolDescriptors.CalcMolFormula(molecule),
        "weight": round(Descriptors.MolWt(molecule), 2),
        "heavy_atoms": molecule.GetNumHeavyAtoms(),
        "logp": round(Descriptors.MolLogP(molecule), 2),
        "tpsa": round(rdMolDescriptors.CalcTPSA(molecule), 2),
        "h_donors": rdMolDescriptors.CalcNumHBD(molecule),
        "h_acceptors": rdMolDescriptors.CalcNumHBA(molecule),
        "rotatable_bonds": rdMolDescriptors.CalcNumRotatableBonds(molecule),
    }


@ags.tool(setup=Lab, idempotent=True, effects="none")
def similarity(lab: Lab, smiles: str) -> dict[str, Any]:
    """The library's nearest drugs, best first, by the Tanimoto similarity of Morgan fingerprints."""
    from rdkit import DataStructs

    scores = DataStructs.BulkTanimotoSimilarity(lab.fingerprint(parse(smiles)), list(lab.library.values()))
    ranked = sorted(zip(lab.library, scores, strict=True), key=lambda pair: -pair[1])
    return {"nearest": [{"name": name, "tanimoto": round(score, 3)} for name, score in ranked[:_NEIGHBOURS]]}
