import pytest

import agentsched as ags


def test_a_faster_gpu_divides_its_steps_and_leaves_the_tools_alone():
    steps = [{"tool": "search", "cpu_s": 1.5}, {"input_tokens": 3000, "output_tokens": 200}]
    scenario = {"format": 1, "system": {"cores": 4}, "class": [{"name": "rag", "steps": steps}]}
    plain, fast = (ags.simulate(scenario, requests=1, gpu_speed=speed) for speed in (None, 4))
    replayed = ags.simulate(fast)

    def seconds(result, kind):
        return sum(span.end_s - span.start_s for span in result.spans if span.kind == kind)

    assert seconds(fast, "tool") == pytest.approx(seconds(plain, "tool"))
    for result in (fast, replayed):
        assert seconds(result, "decode") == pytest.approx(seconds(plain, "decode") / 4)
        assert seconds(result, "prefill") == pytest.approx(seconds(plain, "prefill") / 4)


def test_a_speed_of_zero_is_refused():
    with pytest.raises(ags.InputError, match="gpu_speed must be"):
        ags.simulate("chat", gpu_speed=0)
