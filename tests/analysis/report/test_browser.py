import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

import agentsched as ags
from agentsched.analysis.comparison import figure
from agentsched.cli.main import main

MARKUP = "</svg></td><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>{{7*7}}"
SHORT = "<b>$\\bad{$&amp;名"
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def folders(simulated, tmp_path_factory, cluster):
    """Made before Playwright starts, since it takes over this thread's event loop."""

    @ags.tool(name=SHORT)
    def echo(text):
        if text.startswith("!"):
            raise ValueError(text)
        return text

    async def agent(text):
        await ags.generate(await echo(text), max_tokens=3)
        return text

    agent.__name__ = agent.__qualname__ = MARKUP
    out = tmp_path_factory.mktemp("real")
    inputs = [MARKUP, "!" + MARKUP, "half a pair \ud800, \x1b[31m and " + "long" * 999]
    result = ags.run(agent, inputs, policy="auto", llm="emulated", max_workers=1, out=out)
    assert main(["report", str(out)]) == 0
    (out / "card.html").write_text("<meta charset=utf-8>" + result._repr_html_())
    return {"simulated": simulated, "real": out}


@pytest.fixture(scope="module")
def browser(folders):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a file. It must ask for no other, and the browser must have no complaint."""
    page, asked, complaints = browser.new_page(), [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def open(path):
        page.goto(path.as_uri())
        assert [url for url in asked if not url.startswith("data:")] == [path.as_uri()]
        assert not complaints
        return page

    yield open
    page.close()


def test_the_conclusion_comes_first_and_every_section_is_drawn(folders, visit):
    page = visit(folders["simulated"] / "report.html")
    assert page.locator("h2").all_inner_texts() == [
        *("Conclusion", "Latency", "Where the time went", "CPU and GPU over time"),
        *("What auto chose", "Energy", "Requests", "Settings"),
    ]
    assert page.locator(".headline").bounding_box()["y"] < 250
    assert "Simulated" in page.locator("header").inner_text()
    runs = json.loads((folders["simulated"] / "summary.json").read_text())["runs"]
    for run, row in zip(runs, page.locator("#conclusion tbody tr").all(), strict=True):
        assert row.locator("td").all_inner_texts()[1:5] == list(
            map(figure, run["latency_s"]["total"].values())
        )
        assert page.locator(f"#latency path[style*='{ags.policy_color(run['policy']).lower()}']").count() > 3
    assert {"class agent", "class chat"} < set(page.locator("#latency svg text").all_text_contents())
    assert {"tool fetch", "tool index"} < set(page.locator(".learned svg text").all_text_contents())
    assert "GPU: LLM calls" in page.locator("#timelines svg text").all_text_contents()


@pytest.mark.parametrize("name", ["simulated", "real"])
def test_it_fits_a_phone_and_no_label_is_cut_off(folders, visit, name):
    page = visit(folders[name] / "report.html")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    cut = """texts => texts.filter(text => {
        const own = text.getBoundingClientRect(), chart = text.ownerSVGElement.getBoundingClientRect();
        return Math.max(chart.left - own.left, own.right - chart.right, chart.top - own.top,
                        own.bottom - chart.bottom) > 2;
    }).map(text => text.textContent)"""
    assert page.locator("svg text").count() > 50
    assert page.locator("svg text").evaluate_all(cut) == []


def test_markup_in_prompts_errors_and_names_stays_text(folders, visit):
    page = visit(folders["real"] / "report.html")
    assert page.locator("script, img, b").count() == 0
    assert page.title() == f"{MARKUP}: agentsched report"
    assert "Emulated LLM" in page.locator("header").inner_text()
    cells = page.locator("td").all_inner_texts()
    assert MARKUP in cells and SHORT in cells and any(f"ValueError: !{MARKUP}" in cell for cell in cells)
    assert f"tool {SHORT}" in page.locator("svg text").all_text_contents()


def test_markup_stays_text_in_a_notebook_too(folders, visit):
    page = visit(folders["real"] / "card.html")
    assert page.locator("script, img, b").count() == 0
    assert SHORT in page.locator("td").all_inner_texts()
