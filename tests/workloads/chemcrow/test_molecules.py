import pytest
from rdkit import Chem
from rdkit.Chem.rdMolDescriptors import CalcMolFormula

from agentsched.workloads.chemcrow.molecules import HEAVY, LIBRARY, MEDIUM

# Model-labelled: written from each name, not computed from its SMILES.
FORMULAS = """
sildenafil=C22H30N6O4S gefitinib=C22H24ClFN4O3 erlotinib=C22H23N3O4 dasatinib=C22H26ClN7O2S
sorafenib=C21H16ClF3N4O3 sunitinib=C22H27FN4O2 losartan=C22H23ClN6O valsartan=C24H29N5O3
irbesartan=C25H28N6O aripiprazole=C23H27Cl2N3O2 risperidone=C23H27FN4O2 ziprasidone=C21H21ClN4OS
donepezil=C24H29NO3 verapamil=C27H38N2O4 diltiazem=C22H26N2O4S amlodipine=C20H25ClN2O5
carvedilol=C24H26N2O4 tamoxifen=C26H29NO raloxifene=C28H27NO4S glibenclamide=C23H28ClN3O5S
glipizide=C21H27N5O4S sitagliptin=C16H15F6N5O rivaroxaban=C19H18ClN3O5S apixaban=C25H25N5O4
tadalafil=C22H19N3O4 ezetimibe=C24H21F2NO3 rosuvastatin=C22H28FN3O6S methotrexate=C20H22N8O5
loperamide=C29H33ClN2O2 domperidone=C22H24ClN5O2 olaparib=C24H23FN4O3 ibrutinib=C25H24N6O2
palbociclib=C24H29N7O2 pazopanib=C21H23N7O2S doxazosin=C23H25N5O5 tamsulosin=C20H28N2O5S
caffeine=C8H10N4O2 ibuprofen=C13H18O2 naproxen=C14H14O3 ketoprofen=C16H14O3 diclofenac=C14H11Cl2NO2
lidocaine=C14H22N2O procaine=C13H20N2O2 propranolol=C16H21NO2 atenolol=C14H22N2O3 metoprolol=C15H25NO3
salbutamol=C13H21NO3 melatonin=C13H16N2O2 tryptophan=C11H12N2O2 levodopa=C9H11NO4 carbamazepine=C15H12N2O
phenytoin=C15H12N2O2 lamotrigine=C9H7Cl2N5 diphenhydramine=C17H21NO chlorphenamine=C16H19ClN2
sulfamethoxazole=C10H11N3O3S dapsone=C12H12N2O2S aciclovir=C8H11N5O3 adenosine=C10H13N5O4
captopril=C9H15NO3S clonidine=C9H9Cl2N3 hydrochlorothiazide=C7H8ClN3O4S2 tolbutamide=C12H18N2O3S
gemfibrozil=C15H22O3 cimetidine=C10H16N6S metoclopramide=C14H22ClN3O2 venlafaxine=C17H27NO2
sertraline=C17H17Cl2N bupropion=C13H18ClNO resveratrol=C14H12O3 biotin=C10H16N2O3S baclofen=C10H12ClNO2
aspirin=C9H8O4 paracetamol=C8H9NO2 theophylline=C7H8N4O2 flurbiprofen=C15H13FO2 benzocaine=C9H11NO2
pindolol=C14H20N2O2 adrenaline=C9H13NO3 sulfadiazine=C10H10N4O2S imipramine=C19H24N2
fluoxetine=C17H18F3NO haloperidol=C21H23ClFNO2 nifedipine=C17H18N2O6 prazosin=C19H21N5O4
linezolid=C16H20FN3O4 vardenafil=C23H32N6O4S imatinib=C29H31N7O vandetanib=C22H24BrFN4O2
candesartan=C24H20N6O3 glimepiride=C24H34N4O5S fluvastatin=C24H26FNO4
"""
EVERY = HEAVY | MEDIUM | LIBRARY


def test_each_smiles_has_the_formula_of_its_name():
    found = {name: CalcMolFormula(Chem.MolFromSmiles(smiles)) for name, smiles in EVERY.items()}
    assert found == dict(pair.split("=") for pair in FORMULAS.split())


def test_no_molecule_appears_twice():
    assert len(set(map(Chem.CanonSmiles, EVERY.values()))) == len(HEAVY) + len(MEDIUM) + len(LIBRARY)


@pytest.mark.parametrize(("molecules", "fewest", "most"), [(HEAVY, 28, 34), (MEDIUM, 14, 20)])
def test_a_set_fills_a_batch_and_keeps_to_its_size(molecules, fewest, most):
    atoms = [Chem.MolFromSmiles(smiles).GetNumHeavyAtoms() for smiles in molecules.values()]
    assert len(atoms) >= 32
    assert (min(atoms), max(atoms)) == (fewest, most)
