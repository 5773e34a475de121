"""What is learned from some requests and predicted for others, and the file that keeps it."""

import json
import pickle
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentsched.core.decisions import Admit, Start
from agentsched.core.errors import InputError
from agentsched.core.events import Cost
from agentsched.core.policy import Setting
from agentsched.core.scheduler import Scheduler
from agentsched.core.work import Call, Request
from agentsched.features.speculation.call_history import CallHistory, call_key
from agentsched.features.speculation.patterns import Patterns
from agentsched.features.speculation.runtime.pattern_file import NAME, read_patterns, write_patterns
from agentsched.policies.auto import Auto
from agentsched.policies.comb import Comb


def play(patterns, agent, input, name="agent", completes=True):
    """Returns what was predicted at each LLM call."""
    call_history, predicted = CallHistory(patterns, name, input), []

    def llm():
        predicted.append([(each.tool, each.args, each.kwargs) for each in call_history.llm_began()])

    def call(tool, *args, gives=None, effects="none", **kwargs):
        call_history.asked(tool, effects, args, kwargs)
        call_history.answered(tool, args, kwargs, gives)
        return gives

    agent(input, llm, call)
    if completes:
        call_history.completed()
    return predicted


def taught(agent, inputs):
    patterns = Patterns()
    for input in inputs:
        play(patterns, agent, input)
    return patterns


def researcher(question, llm, call):
    llm()
    hits = [{"rank": rank, "secret_field": f"{question}/{rank}"} for rank in range(3)]
    found = call("search", question, limit="secret constant", gives={"hits": hits})
    llm()
    for hit in found["hits"][:2]:
        call("fetch", hit["secret_field"])
    llm()
    call("cite", question)
    llm()


def test_it_predicts_from_the_input_constants_and_results_of_a_new_request():
    cite = ("cite", ("z",), {})
    assert play(taught(researcher, "abc"), researcher, "z") == [
        [("search", ("z",), {"limit": "secret constant"}), cite],
        [("fetch", ("z/0",), {}), ("fetch", ("z/1",), {}), cite],
        [cite],
        [],
    ]


@dataclass
class Hit:
    vector: np.ndarray
    title: str


@pytest.mark.parametrize(
    "derive",
    [
        lambda line, hit: int(line),
        lambda line, hit: line.strip(),
        lambda line, hit: hit,
        lambda line, hit: hit.vector.copy(),
        lambda line, hit: hit.title.lower(),
        lambda line, hit: {"query": line, "filters": [hit.title, 3, None]},
    ],
)
def test_the_ways_in_which_an_argument_may_derive(derive):
    def hit(line):
        return Hit(np.arange(4) * int(line), f"Title{line}")

    def agent(line, llm, call):
        found = call("find", gives=hit(line))
        llm()
        call("use", derive(line, found))

    ((prediction,),) = play(taught(agent, [" 1", " 2", " 3"]), agent, " 9")
    assert call_key(*prediction[1:]) == call_key((derive(" 9", hit(" 9")),), {})


def test_an_argument_that_the_model_makes_up_is_not_guessed():
    def agent(number, llm, call):
        llm()
        call("calculator", f"{number} + 1")

    patterns = Patterns()
    assert [play(patterns, agent, number) for number in range(20)] == [[[]]] * 20


def choose(choice):
    def agent(number, llm, call):
        items = call("list", gives=[f"{number}-{index}" for index in range(10)])
        llm()
        call("open", items[choice(number)])

    return agent


@pytest.mark.parametrize(
    ("choice", "expected"), [(lambda n: n % 2, {"x-0", "x-1"}), (lambda n: n % 10, set())]
)
def test_only_likely_alternatives_are_guessed(choice, expected):
    (predicted,) = play(taught(choose(choice), range(40)), choose(lambda _: 0), "x")
    assert {args[0] for _, args, _ in predicted} == expected


def test_it_follows_a_change_of_habit():
    patterns = taught(choose(lambda n: 0 if n < 200 else 5), range(230))
    assert play(patterns, choose(lambda _: 0), "x") == [[("open", ("x-5",), {})]]


def test_classes_and_unfinished_requests_teach_nothing_about_others():
    patterns = taught(researcher, "abc")
    assert not any(play(patterns, researcher, "z", name="other"))
    for input in range(50):
        play(patterns, lambda _, llm, call: llm(), input, completes=False)
    assert play(patterns, researcher, "z")[0]


def test_a_read_is_not_predicted_across_a_write():
    def agent(path, llm, call):
        llm()
        call("write", path, effects="any")
        llm()
        call("read", path, effects="reads")
        call("hash", path)

    first, second = play(taught(agent, "abc"), agent, "z")
    assert ([call[0] for call in first], [call[0] for call in second]) == (["hash"], ["read", "hash"])


def test_keys_tell_apart_what_equality_does_not():
    different = [1, 1.0, True, "1", (1,), [1], 0.0, -0.0, {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    different += [np.zeros(2), np.zeros(2, int), np.zeros((2, 1)), np.asfortranarray(np.eye(2, 3))]
    keys = {call_key((value,), {}) for value in different}
    assert len(keys - {None}) == len(different)
    text = "ab" * 3
    assert call_key((text, text), {}) == call_key((text, "".join(text)), {})


def test_keys_tell_which_of_two_like_objects_is_meant():
    """A tool sees which atom of the molecule it was given, although both are carbon."""
    atoms = [["C"], ["C"]]
    assert len({call_key((atoms, atom), {}) for atom in (*atoms, ["C"])}) == 3
    assert call_key((atoms, atoms[1]), {}) == call_key(pickle.loads(pickle.dumps((atoms, atoms[1]))), {})


def test_awkward_values_do_no_harm():
    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    ring, knot, wide = [], Hit(None, ""), ["x" * 1000]
    ring.append(ring)
    knot.title = knot
    for _ in range(60):
        wide = [wide, wide]

    def agent(make, llm, call):
        value = call("make", gives=make())
        llm()
        call("use", value)

    for make in (lambda: ring, lambda: knot, lambda: wide):
        (((_, (value,), _),),) = play(taught(agent, [make] * 2), agent, make)
        assert value is make()
    for make in (Hostile, lambda: (yield), lambda: bytes(5 << 20)):
        assert play(taught(agent, [make] * 2), agent, make) == [[]]


def test_a_prediction_adds_no_key_to_a_defaultdict():
    def agent(groups, llm, call):
        llm()
        if "errors" in groups:
            call("explain", groups["errors"])

    patterns = taught(agent, [defaultdict(str, errors=text) for text in "abc"])
    assert play(patterns, agent, defaultdict(str, errors="z")) == [[("explain", ("z",), {})]]
    play(patterns, agent, clean := defaultdict(str))
    assert not clean


@pytest.mark.parametrize("kind", ["dict", "list", "object", "slots", "text"])
def test_looking_at_a_result_runs_none_of_its_code(kind):
    """A cursor, a lazy proxy or a cache that counts its hits is changed by a look."""
    ran = []

    def watched(base, *names):
        def method(name):
            return lambda *args: ran.append(name) or getattr(base, name)(*args)

        return type("Watched", (base,), {name: method(name) for name in ("__getattribute__", *names)})

    @dataclass(slots=kind == "slots")
    class Page:
        url: str

    make = {
        "dict": lambda url: watched(dict, "__getitem__", "__iter__")(url=url),
        "list": lambda url: watched(list, "__getitem__", "__iter__")([url]),
        "text": lambda url: watched(int, "__str__")(url),
    }.get(kind, watched(Page))

    def agent(number, llm, call, make=make):
        call("find", gives=make(str(number * 7)))
        llm()
        call("open", str(number * 7))

    # Taught on plain numbers, the pattern is to convert the result to text.
    teacher = (lambda *args: agent(*args, make=int)) if kind == "text" else agent
    (predicted,) = play(taught(teacher, [1, 2, 3]), agent, 9)
    assert (predicted, ran) == ([] if kind == "text" else [("open", ("63",), {})], [])


def test_memory_stops_growing():
    def agent(number, llm, call):
        for turn in range(4):
            llm()
            call(f"tool {number} {turn}", f"{number} {turn}", **{f"k{number}": number})

    patterns, sizes = Patterns(), []
    for numbers in (range(1000, 1150), range(1150, 1400)):
        for number in numbers:
            play(patterns, agent, number)
        sizes.append(len(pickle.dumps(patterns)))
    assert sizes[1] < 1.05 * sizes[0]


def test_comb_takes_an_adopted_call_for_the_cpu_stage():
    scheduler = Scheduler(Comb(b_cap=1).build(Setting(1, batch=True)), 1)
    first, second = (Request(id, "agent", "cpu", 0.0) for id in range(2))
    scheduler.arrive(0.0, first)
    scheduler.arrive(0.0, second)
    assert scheduler.decide(0.0) == [Admit(first)]
    scheduler.adopted(0.0, Call(0, first, "tool", "early", 1), Cost(1.0))
    scheduler.ready(1.0, Call(1, first, "llm", "llm"))
    assert Admit(second) in scheduler.decide(1.0)


@pytest.mark.parametrize("costs_s", [{"a": 5.0, "b": 0.1}, {"a": 0.1, "b": 5.0}])
def test_auto_learns_the_full_cost_of_calls_that_it_never_ran(costs_s):
    scheduler = Scheduler(Auto(without=["overtaking"]).build(Setting(1)), 1)
    calls = []
    for id, name in enumerate("abab"):
        scheduler.arrive(0.0, request := Request(id, name, "cpu", 0.0))
        scheduler.decide(0.0)
        calls.append(Call(id, request, "tool", name, 1))
        if id < 2:
            scheduler.adopted(0.0, calls.pop(), Cost(costs_s[name]))
            scheduler.leave(0.0, request, "completed")
    for call in calls:
        scheduler.ready(0.0, call)
    started = [each.call.name for each in scheduler.decide(0.0) if isinstance(each, Start)]
    assert started == [min(costs_s, key=costs_s.get)]


def test_the_file_predicts_what_the_run_did(tmp_path):
    patterns = taught(researcher, "abc")
    write_patterns(tmp_path, patterns, store_text=True)
    assert play(read_patterns(tmp_path), researcher, "z") == play(patterns, researcher, "z")


def test_without_text_the_file_holds_no_value_and_constants_are_soon_learned_again(tmp_path):
    def agent(question, llm, call):
        researcher(question, llm, call)
        call("log", {"secret key": question})

    write_patterns(
        tmp_path, taught(agent, ["secret input"] * 9 + list("abcdefgh")), False, {"search": ["limit"]}
    )
    assert "secret" not in (tmp_path / NAME).read_text()
    patterns = read_patterns(tmp_path / NAME)
    first, _, third = (play(patterns, agent, input) for input in "xyz")
    assert first[1][:2] == [("fetch", ("x/0",), {}), ("fetch", ("x/1",), {})]
    assert [call[0] for call in first[0]] == ["cite"]
    assert ("search", ("z",), {"limit": "secret constant"}) in third[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "does not hold a JSON object"),
        ("[]", "does not hold a JSON object"),
        ('{"format": 1, "runs": []}', "no contexts"),
        ('{"format": 2, "contexts": []}', "has format 2"),
        ('{"format": 1, "contexts": [{"clas": "a"}]}', "Did you mean 'class'"),
        (None, "only a run with --speculate writes one"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    if text is not None:
        (tmp_path / NAME).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_patterns(tmp_path)


@given(st.data())
def test_a_damaged_file_is_refused_or_harmless(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("patterns")
    write_patterns(folder, taught(researcher, "ab"), store_text=True)
    document = parent = json.loads((folder / NAME).read_text())
    places, line = [], [document]
    while line:
        parent = line.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            line += [parent[key]] * isinstance(parent[key], dict | list)
    parent, key = places[data.draw(st.integers(0, len(places) - 1))]
    parent[key] = data.draw(st.sampled_from([None, -1, 0, 1e400, "x", [], [[]], {}, {"list": 3}, True]))
    (folder / NAME).write_text(json.dumps(document))
    try:
        patterns = read_patterns(folder)
    except InputError:
        return
    play(patterns, researcher, "z")
    write_patterns(folder, patterns, store_text=False)
