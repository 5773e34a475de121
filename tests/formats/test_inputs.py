from argparse import Namespace

import pytest

from agentsched import InputError
from agentsched.cli import workloads
from agentsched.formats import inputs
from agentsched.scenario.arrivals import Load

QUESTIONS = ['Why "yield", and when?', "# of cafés; total?", "Total"]


@pytest.fixture
def read(tmp_path):
    def read(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return inputs.read_inputs(str(tmp_path / name))

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'Why "yield", and when?\n\n# of cafés; total?\nTotal'),
        ("a.csv", '"Why ""yield"", and when?"\n# of cafés; total?\n\nTotal\n'),
        ("a.csv", '"Why ""yield"", and when?";\n"# of cafés; total?";\nTotal;\n'),
        ("a.csv", 'Question\nWhy "yield", and when?\n# of cafés; total?\nTotal\n'),
        ("a.CSV", 'For Monday;\n\nPrompts;\n"Why ""yield"", and when?";\n"# of cafés; total?";\n;\nTotal;'),
        ("a.csv", 'id,Text\n1,"Why ""yield"", and when?"\n2,# of cafés; total?\nid,Text\n3,Total'),
        ("a.tsv", 'query\tid\nWhy "yield", and when?\t1\n# of cafés; total?\t2\nTotal\t3'),
        ("a.json", '[\n"Why \\"yield\\", and when?", "# of cafés; total?",\n "Total"]'),
        ("a.jsonl", '[\n"Why \\"yield\\", and when?",\n"# of cafés; total?",\n"Total"\n]'),
        ("a.ndjson", '"Why \\"yield\\", and when?"\n{"id": 2,\n"Prompt": "# of cafés; total?"}\n"Total"'),
    ],
)
def test_every_format_gives_the_same_texts(read, name, text):
    assert read(name, text).texts("chat") == QUESTIONS


def test_json_values_stay_as_they_are(read):
    assert read("a.jsonl", '[1, 2]\n{"A": null}\n-1.5\n"x"').values == [[1, 2], {"A": None}, -1.5, "x"]


def test_a_cell_may_span_lines(read):
    found = read("a.csv", 'prompt,id\n"one,\ntwo",1\nthree,2')
    assert (found.values, found.lines) == (["one,\ntwo", "three"], [2, 4])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '"a"\n{"n": [NaN]}', "line 2: NaN"),
        ("a.jsonl", "1e999", "line 1: NaN and infinite"),
        ("a.jsonl", '"a"\n1,5', "line 2: not valid JSON"),
        ("a.jsonl", '"a"\nplain words\n"b"', "line 2: not valid JSON"),
        ("a.jsonl", '"a"\n\n{"body": "b"}', "line 3: chat takes text"),
        ("a.jsonl", '{"prompt": "a", "text": "b"}', "line 1: chat takes text"),
        ("a.csv", "one\ntwo,three", "line 2: 2 cells"),
        ("a.csv", "prompt,question\na,b", "line 1: 2 columns"),
        ("a.csv", 'prompt,id\n"open,1\nnext,2', "line 2: a quote"),
        ("a.json", "[]", "is empty"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(read, name, text, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(name, text).texts("chat")


@pytest.mark.parametrize(("name", "text"), [("a.txt", "a\nb\nc\n"), ("a.json", "[1, 2, 3]")])
def test_the_limit_on_requests(read, monkeypatch, name, text):
    monkeypatch.setattr(inputs, "MAX_REQUESTS", 2)
    with pytest.raises(InputError, match="limit of 2 "):
        read(name, text)


def test_a_built_in_workload_gets_the_text_of_an_object(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"id": 1, "question": "Why?"}')
    args = Namespace(inputs=str(path), requests=None, llm="emulated", model=None)
    mix = workloads.prepare(workloads.parse("chat"), args, Load(), 16)
    assert [order.input for order in mix.plan.orders] == ["Why?"]
    with pytest.raises(InputError, match="limit of 10,000,000 requests"):
        workloads.prepare(workloads.parse("chat:0.00000001,toolformer:1"), args, Load(), 16)
