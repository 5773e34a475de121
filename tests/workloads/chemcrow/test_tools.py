import pytest

import agentsched as ags
from agentsched.workloads.chemcrow import molecule_tools
from agentsched.workloads.chemcrow.molecules import HEAVY, MEDIUM

ASPIRIN = "CC(=O)Oc1ccccc1C(=O)O"


@pytest.fixture(scope="module")
def lab():
    return molecule_tools.Lab()


def test_the_descriptors_of_aspirin(lab):
    found = molecule_tools.descriptors.function(lab, ASPIRIN)
    known = {"formula": "C9H8O4", "weight": 180.16, "heavy_atoms": 13, "logp": 1.31, "tpsa": 63.6}
    assert found.items() >= (known | {"h_donors": 1}).items()


def test_butane_has_its_anti_and_gauche_minima(lab):
    found = molecule_tools.conformers.function(lab, "CCCC")
    assert (found["force_field"], found["converged"]) == ("MMFF94", molecule_tools.CONFORMERS)
    # MMFF94 puts gauche 0.78 kcal/mol above anti.
    assert found["lowest_kcal_mol"] == pytest.approx(-5.08, abs=0.011)
    assert found["highest_kcal_mol"] - found["lowest_kcal_mol"] == pytest.approx(0.78, abs=0.011)


def test_conformers_depend_on_the_molecule_not_on_its_spelling_name_or_salt(lab):
    spellings = [MEDIUM["lidocaine"], "Cc1cccc(C)c1NC(=O)CN(CC)CC lidocaine", "Cl." + MEDIUM["lidocaine"]]
    first, *others = (molecule_tools.conformers.function(lab, smiles) for smiles in spellings)
    assert others == [first, first]


def test_uff_takes_over_for_boron_and_a_dummy_atom_is_refused(lab):
    assert molecule_tools.conformers.function(lab, "OB(O)c1ccccc1")["force_field"] == "UFF"
    with pytest.raises(ags.InputError, match="neither MMFF94 nor UFF"):
        molecule_tools.conformers.function(lab, "*CC")


@pytest.mark.parametrize(
    ("smiles", "relative"),
    [
        (HEAVY["sildenafil"], "vardenafil"),
        (HEAVY["doxazosin"], "prazosin"),
        (MEDIUM["caffeine"], "theophylline"),
    ],
)
def test_a_drug_is_nearest_to_its_relative(lab, smiles, relative):
    first, second, third = molecule_tools.similarity.function(lab, smiles)["nearest"]
    assert first["name"] == relative
    assert 1 > first["tanimoto"] > second["tanimoto"] >= third["tanimoto"]


def test_a_library_drug_is_identical_to_itself(lab):
    assert molecule_tools.similarity.function(lab, ASPIRIN)["nearest"][0] == {
        "name": "aspirin",
        "tanimoto": 1.0,
    }


@pytest.mark.parametrize(
    ("smiles", "reason"),
    [
        ("C1CC", "unclosed ring"),
        ("CC(C", "parenthes"),
        ("C(C)(C)(C)(C)C", "valence"),
        ("c1cccc1", "kekulize"),
        ("aspirin", "syntax error"),
        ("CC\N{DEGREE SIGN}", "characters"),
        ("CC\0O", "characters"),
        (" ", "empty"),
        (None, "text"),
        ("C" * 1001, "longer"),
    ],
)
def test_an_invalid_smiles_is_refused_in_one_line(smiles, reason, capfd):
    with pytest.raises(ags.InputError, match=f"^invalid SMILES .*{reason}.*$"):
        molecule_tools.parse(smiles)
    assert capfd.readouterr().err == ""
