import asyncio
import sys

import pytest

import agentsched as ags
from agentsched.workloads import chemcrow
from agentsched.workloads.chemcrow import molecule_tools
from agentsched.workloads.chemcrow.molecules import HEAVY, MEDIUM


def test_an_invalid_smiles_fails_alone_and_the_others_get_real_results(cluster):
    inputs = [HEAVY["sildenafil"], "C1CC", MEDIUM["caffeine"]]
    result = ags.run(chemcrow.load(conformers=2).agent, inputs, llm="emulated", max_workers=1)

    [failed] = [request for request in result.requests if request.error]
    assert "invalid SMILES 'C1CC': unclosed ring" in failed.error
    lab = molecule_tools.Lab()
    for smiles, output in zip(inputs[::2], result.outputs[::2], strict=True):
        assert output["scripted"] and output["answer"]
        assert {call["tool"]: call["result"] for call in output["calls"]} == {
            "conformers": molecule_tools.conformers.function(lab, smiles, 2),
            **{
                tool.name: tool.function(lab, smiles)
                for tool in (molecule_tools.descriptors, molecule_tools.similarity)
            },
        }


def test_a_capable_model_chooses_its_own_calls(cluster, monkeypatch):
    async def chat(messages, **_):
        if messages[-1]["role"] == "tool":
            return ags.Reply(messages[-1]["content"], "stop", 1, 1)
        return ags.Reply("", "tool_calls", 1, 1, (ags.ToolCall("a", "descriptors", '{"smiles": "CCO"}'),))

    monkeypatch.setattr(ags, "chat", chat)
    [output] = ags.run(chemcrow.load(scripted=False).agent, ["OCC"], llm="emulated").outputs
    assert [call["tool"] for call in output["calls"]] == ["descriptors"]
    assert '"formula": "C2H6O"' in output["answer"]
    assert not output["scripted"]


@pytest.mark.parametrize("scripted", [True, False])
def test_either_mode_is_named_and_refuses_an_invalid_smiles(scripted):
    workload = chemcrow.load(scripted=scripted)
    assert workload.settings["scripted"] is scripted
    assert any("scripted" in note for note in workload.notes) is scripted
    with pytest.raises(ags.InputError, match="unclosed ring"):
        asyncio.run(workload.agent("C1CC"))


def test_the_sets_are_the_inputs_and_the_tools_share_a_pool():
    assert chemcrow.load(molecules="medium").inputs == list(MEDIUM.values())
    workload = chemcrow.load()
    assert workload.inputs == list(HEAVY.values())
    assert {(tool.setup, tool.threads, tool.idempotent) for tool in workload.tools} == {
        (molecule_tools.Lab, 1, True)
    }


def test_without_rdkit_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "rdkit", None)
    with pytest.raises(ags.InputError, match=r'pip install "\.\[chem\]"'):
        chemcrow.load()


@pytest.mark.parametrize("option", [{"molecules": "light"}, {"max_tokens": 0}, {"conformers": 0}])
def test_a_bad_option_is_refused(option):
    with pytest.raises(ags.InputError, match="must be"):
        chemcrow.load(**option)
