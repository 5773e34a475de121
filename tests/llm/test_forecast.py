import pytest

from agentsched.gpu.size import ModelSize
from agentsched.llm.engine_forecast import EngineForecast
from agentsched.llm.engine_steps import EngineStep
from agentsched.llm.handover import Recipe
from agentsched.llm.messages import Prompt

PROMPT = Prompt([{"role": "user", "content": "x" * 8000}], 100)


@pytest.fixture
def forecast():
    """Its probe took a millisecond a token, and it has learned that `PROMPT` is 1,000 tokens."""
    forecast = EngineForecast(Recipe(ModelSize(1e9, 1e-3, 1e5), kv_tokens=5000), 500, 0.5)
    forecast.counted(PROMPT, 1000)
    return forecast


def test_it_begins_from_the_probe(forecast):
    outlook = forecast.outlook(PROMPT)
    assert outlook[:3] == pytest.approx((1000, 1.0, 0.5 + 0.1), rel=0.01) and outlook.room


def test_it_learns_from_full_steps_and_the_decodes_between_them(forecast):
    forecast.stepped(EngineStep("prefill", (), ((5, 0),)), 9.0, 5000)
    assert forecast.outlook(PROMPT).prefill_s == pytest.approx(1.0, rel=0.01)
    for _ in range(30):
        forecast.stepped(EngineStep("decode", (), ((1, 50),)), 0.5, 5000)
        forecast.stepped(EngineStep("prefill", (), ((300, 0), (200, 0))), 1.0, 1099)
    outlook = forecast.outlook(PROMPT)
    assert outlook.prefill_s == pytest.approx(3.0, rel=0.01) and not outlook.room
