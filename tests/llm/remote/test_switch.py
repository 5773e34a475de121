"""Worked by hand, with a threshold of 2 s, a cap of 2 and a probe every 5 s."""

import pytest

from agentsched.llm.remote.switch import FailoverSwitch


@pytest.fixture
def switch():
    return FailoverSwitch(after_s=2, cap=2, probe_s=5)


def routes(switch, now_s, calls):
    return [switch.route(now_s, call) for call in calls]


def test_a_call_that_is_still_queueing_diverts_work_up_to_the_cap(switch):
    assert [switch.route(0, "a"), switch.route(2, "b")] == ["first", "first"]
    assert routes(switch, 2.1, "cde") == ["second", "second", "first"]
    switch.left(3, "c")
    assert routes(switch, 3, "fg") == ["second", "first"]


def test_a_long_reply_is_no_queue(switch):
    switch.route(0, "a")
    switch.served(1.9, "a")
    switch.left(60, "a")
    assert switch.route(60, "b") == "first" and not switch.diverted


@pytest.mark.parametrize("ending", [FailoverSwitch.served, FailoverSwitch.left])
def test_a_long_wait_that_has_ended_diverts_work(switch, ending):
    switch.route(0, "a")
    ending(switch, 3, "a")
    assert switch.route(3, "b") == "second"


def test_work_returns_only_below_half_of_the_threshold(switch):
    switch.route(0, "a")
    switch.served(3, "a")
    assert switch.route(7.9, "b") == "second"
    assert routes(switch, 8, "cd") == ["first", "second"]
    switch.served(9.5, "c")
    assert switch.diverted, "1.5 s would not have diverted work, but does not bring it back either"
    switch.left(10, "b")
    assert switch.route(13, "e") == "first"
    switch.served(14, "e")
    assert routes(switch, 14, "fg") == ["first", "first"] and switch.diversions == 1


def test_one_quick_answer_just_after_the_switch_does_not_undo_it(switch):
    switch.route(0, "a")
    assert routes(switch, 3, "bcd") == ["second", "second", "first"]
    switch.served(3.1, "d")
    assert switch.diverted


def test_one_probe_at_a_time(switch):
    switch.first_failed(0)
    assert [switch.route(5, "a"), switch.route(11, "b")] == ["first", "second"]
    switch.left(12, "a")
    assert switch.route(12, "c") == "first"


def test_a_stuck_call_that_was_overtaken_does_not_divert_work_for_ever(switch):
    switch.route(0, "stuck")
    assert [switch.route(3, "b"), switch.route(8, "probe")] == ["second", "first"]
    switch.served(8.1, "probe")
    switch.left(9, "stuck")
    assert switch.route(9, "c") == "first"


def test_while_the_first_is_down_calls_wait_and_probes_honour_retry_after(switch):
    switch.route(0, "early")
    switch.first_failed(1, retry_after_s=9)
    switch.served(1.5, "early")
    assert routes(switch, 9.9, "abc") == ["second", "second", "wait"]
    assert routes(switch, 10, "cd") == ["first", "wait"]
    switch.served(11.5, "c")
    assert switch.diverted and switch.route(11.5, "d") == "first"


def test_a_failed_second_is_passed_over_unless_the_first_is_down(switch):
    switch.route(0, "a")
    switch.second_failed(3)
    assert switch.route(3, "b") == "first"
    switch.first_failed(4)
    assert switch.route(4, "c") == "second"
