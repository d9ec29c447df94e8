"""Tests of the rendered files, from synthetic runs with known results, and of the HTML page in a browser."""

# ruff: noqa: F811
import csv
import json
import re
from datetime import UTC, datetime
from itertools import islice

import pytest

import nextword_bench as nb
from browser import PHONE, browser, has_horizontal_overflow, visit  # noqa: F401
from nextword_bench.cli.main import main
from nextword_bench.report.charts import catalog
from nextword_bench.report.charts.timeline import draw_history_charts
from nextword_bench.report.rendering import render_directory
from nextword_bench.results.verdicts import Comparison, HotspotDelta, Verdict
from synthetic_runs import SUGGESTION_MODELS, make_run, simulate_run

LAPTOP = {"width": 1366, "height": 768}
MARKUP_TEXT = '=$x_$ <script>alert(1)</script> | "<img src=x onerror=alert(2)> $\\frac$'
MARKUP_DECODER = "_$a|b$<i>.py:own"
# Lists the chart texts that overlap another text or extend outside their chart.
FIND_MISPLACED_TEXTS = """[...document.querySelectorAll("figure svg")].flatMap(svg => {
  const frame = svg.getBoundingClientRect();
  const boxes = [...svg.querySelectorAll("text")].map(t => [t.textContent, t.getBoundingClientRect()]);
  const overlaps = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
  const isOutside = a => a.left < frame.left - 2 || a.right > frame.right + 2
    || a.top < frame.top - 2 || a.bottom > frame.bottom + 2;
  return boxes.filter(([, a], i) => isOutside(a) || boxes.slice(0, i).some(([, b]) => overlaps(a, b)))
    .map(([text]) => `${svg.parentNode.id}: ${text}`);
})"""


def write_report(directory, *grids, **settings):
    simulate_run(directory, *grids, **settings)
    assert main(["report", str(directory), "--out", str(directory)]) == 0
    return directory


def is_on_first_screen(locator):
    """Return whether all of the element is visible without scrolling."""
    box, viewport = locator.bounding_box(), locator.page.viewport_size
    return box["x"] + box["width"] <= viewport["width"] and box["y"] + box["height"] <= viewport["height"]


def read_column(page, heading, table_id="cases"):
    table = page.locator(f"#{table_id}")
    column_number = table.locator("th .sort").all_text_contents().index(heading) + 1
    return table.locator(f"tbody tr:visible td:nth-child({column_number})").all_text_contents()


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """Return the report of a run that has every task, a mismatch, a failure, and markup in its texts."""
    decoders = ["hf", "cached", "naive", "fast", MARKUP_DECODER, "=m.py:wrong", "m.py:broken"]
    return write_report(
        tmp_path_factory.mktemp("report") / "run",
        {"decoder": decoders, "new_tokens": 8},
        {"decoder": ["hf", "cached"], "batch": [4, 40], "new_tokens": 8},
        {"device": "cuda", "new_tokens": 8},
        {"strategy": ["num_beams=4", "top_k=50", "top_p=0.9,temperature=0.7"], "new_tokens": 8},
        {"task": "suggest", "model": list(SUGGESTION_MODELS)},
        {"task": "translate", "strategy": ["greedy", "num_beams=2", "num_beams=4"], "new_tokens": 8},
        text=MARKUP_TEXT,
    )


@pytest.fixture(scope="module")
def shared_page(report_directory, browser):
    errors = []
    with browser.new_page(viewport=LAPTOP) as page:
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.goto((report_directory / "index.html").as_uri())
        yield page
    assert not errors


@pytest.fixture
def page(shared_page):
    """Return the page of `report_directory`, which the tests share, and clear its filter afterwards."""
    yield shared_page
    shared_page.locator("#cases [type=search]").fill("")


@pytest.mark.slow
def test_summary_leads_with_status_and_leaderboards(report_directory):
    summary = (report_directory / "summary.md").read_text()
    _, status_line, others, title, headings, _, winner, *_ = filter(None, summary.splitlines())
    assert status_line == "**❌ Wrong output in 1 case: =m.py:wrong**"
    assert others.startswith("❌ Failed in 1 case: m.py:broken · ✅ fast is 4.96x")
    assert title.startswith("**gpt2 · greedy** cpu, batch 1")
    assert headings == "| decoder | speed-up | latency | agreement | memory |"
    assert winner.startswith("| 🥇 fast | 4.96x")
    assert winner.endswith("| 100% (100 tokens) | 630 MB (+120 MB) |")
    mismatch, failure, highlight, *_ = summary.partition("### Findings\n\n")[2].splitlines()
    assert mismatch.startswith("- =m.py:wrong is a mismatch on gpt2 (cpu, greedy, batch 1)")
    assert failure.startswith("- m.py:broken failed")
    assert highlight.startswith("- fast is 4.96x")
    for expected in (
        r"- \_\$a\|b\$\<i\>.py:own is 1.3",
        "fast accepts 94.0%",
        "120 MB more memory than hf (630 MB against 510)",
        "(cpu, num_beams=4) scores BLEU 39.0 and chrF 57.2",
        "lstm, by +15.0 points (+15.0 to +15.0); the fastest, ngram2,",
        "| ngram5 | 13.0 | 26.0 (23.3-28.7) | -20.0 (-20.0 to -20.0) |",
    ):
        assert expected in summary


@pytest.mark.slow
def test_every_chart_has_png_and_states_finding(report_directory, page):
    charts = page.locator("figure").all()
    titles = {figure.get_attribute("id"): figure.locator("h3").inner_text() for figure in charts}
    assert {f"{name}.png" for name in titles} == {path.name for path in report_directory.glob("*.png")}
    for name, expected in {
        "speedup": "At best, fast is",
        "position": "ms under cached, and goes from",
        "throughput": "at batch 40, where the ceiling is 3,200",  # 40 rows per step of 500 MB, at 40 GB/s
        "devices": "ms on cuda and",
        "memory": "hf holds 500 MB and fast 620 MB (cpu, greedy, batch 1); a call adds 10.0 to 400.0 MB",
        "latency": "ms under hf (cpu, greedy, batch 1)",
        "strategies": "num_beams=4 gives the likeliest text",
        "suggest-accuracy": "gpt2 has the highest top-3 accuracy, 46.0%",
        "suggest-accuracy-memory": "the cheapest, ngram2, gives 22.0% for 4.00 MB",
        "suggest-accuracy-size": "46.0% for 290 MB",
        "suggest-order": "from 22.0% at order 2 to 26.0% at order 5",
        "translate-quality-beams": "from 36.0 at width 1 to 39.0 at width 4",
        "translate-quality-time": "num_beams=4 has the highest BLEU",
    }.items():
        assert expected in titles[name]
    assert titles["position"].startswith("A step takes about ")
    assert "fast" not in page.locator("#position svg").text_content()  # its steps have several tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"viewport": LAPTOP}, {"viewport": PHONE, "color_scheme": "dark"}], ids=["laptop", "phone"]
)
def test_page_is_self_contained_and_opens_on_dashboard(report_directory, visit, options):
    page = visit("about:blank", offline=True, **options)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto((report_directory / "index.html").as_uri())
    assert requested_urls == [page.url]
    assert not has_horizontal_overflow(page)
    assert page.evaluate(FIND_MISPLACED_TEXTS) == []
    text_color = page.locator("body").evaluate("body => getComputedStyle(body).color")
    is_phone = options["viewport"] == PHONE
    assert (text_color == "rgb(230, 233, 237)") == is_phone
    chart_label = page.locator("#speedup text", has_text="naive")
    assert chart_label.evaluate("label => getComputedStyle(label).fill") == text_color

    winner = page.locator(".leaderboard tbody tr").first
    assert re.fullmatch(
        r"fast .*4\.96x .*100% 100 tokens 630 MB \+120 MB", " ".join(winner.inner_text().split())
    )
    assert is_on_first_screen(page.locator("h1"))
    assert is_on_first_screen(winner)
    assert is_phone or is_on_first_screen(page.locator("#speedup"))
    assert page.locator(".leaderboard").evaluate_all(
        "all => all.every(leaderboard => leaderboard.scrollWidth <= leaderboard.clientWidth)"
    )


@pytest.mark.slow
def test_markup_in_names_and_texts_is_escaped(report_directory, page):
    assert page.locator("img, i:not(.swatch), body script").count() == 1  # the script of the table
    assert MARKUP_DECODER in page.locator("#speedup text").all_text_contents()
    assert MARKUP_DECODER in page.locator("#position text").all_text_contents()
    assert page.locator(".outputs dd").first.text_content() == f"a time, by greedy {MARKUP_TEXT}"
    lines = (report_directory / "summary.md").read_text().splitlines()
    delimiter_counts = {line.replace(r"\|", "").count("|") for line in lines if line.startswith("| cpu ")}
    assert len(delimiter_counts) == 1


@pytest.mark.slow
def test_mismatch_shows_both_outputs_and_margin(page):
    card = page.locator(".divergence")
    assert "diverges from hf at new token 2, by a margin of 1.2" in card.locator("h3").inner_text()
    actual, expected = card.locator(".sides .text").all()
    assert (actual.text_content(), expected.text_content()) == (f" dog barked {MARKUP_TEXT}", " cat purred")
    assert actual.bounding_box()["y"] == expected.bounding_box()["y"]


@pytest.mark.slow
def test_table_sorts_numerically_with_empty_cells_last(page):
    for is_descending in (False, True):
        page.locator("#cases .sort", has_text="tokens/s").click()
        *cells, last_cell = read_column(page, "tokens/s")
        values = [float(cell.replace(",", "")) for cell in cells]
        assert (values, last_cell) == (sorted(values, reverse=is_descending), "")


@pytest.mark.slow
def test_difference_from_best_sorts_numerically(page):
    page.locator("#suggest-cases .sort", has_text="top-3 minus best").click()
    cells = read_column(page, "top-3 minus best", "suggest-cases")
    assert [cell.partition(" ")[0] for cell in cells] == ["-24.0", "-20.0", "-19.0", "-15.0", ""]


@pytest.mark.slow
def test_filter_matches_values_and_columns(page):
    for search_terms, expected_count in {
        "": 15,
        "ok": 13,  # not `new_tokens` or "broken"
        "status=ok": 13,
        "tokens": 0,
        "new=8": 15,
        "new=80": 0,
        "batch=4": 2,  # not 40
        "batch>=4 hf": 2,
        "speedup>4": 1,
        "speed-up<=1": 3,
        "top_p=0.9": 1,
        "strategy=temperature=0.7": 1,
        "a|b$": 1,
    }.items():
        page.locator("#cases [type=search]").fill(search_terms)
        assert page.locator("#cases output").inner_text() == f"{expected_count} of 15", search_terms


@pytest.mark.slow
def test_restored_filter_is_applied(page):
    page.locator("#cases [type=search]").fill("naive")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("document.querySelector('#cases output').value === '1 of 15'")
    assert read_column(page, "decoder") == ["naive"]


@pytest.mark.slow
def test_terms_are_defined_on_page(page):
    assert (
        page.locator(".leaderboard tbody th", has_text="hf").first.inner_text()
        == "hf\ntransformers' generate"
    )
    terms = page.locator(".terms").inner_text()
    for heading in page.locator(".leaderboard thead th:not(:first-child)").all_text_contents():
        assert f"{heading}: " in terms
    assert "mismatch: wrong output" in terms
    assert "can differ from the ratio of the median latencies" in terms
    assert not re.search(r"t\d+-b\d+", page.inner_text("body"))


@pytest.mark.slow
def test_table_downloads_filtered_rows_with_formulas_escaped(report_directory, page):
    def download_rows(search_terms):
        page.locator("#cases [type=search]").fill(search_terms)
        with page.expect_download() as download:
            page.locator("#cases .download").click()
        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    (row,) = download_rows("CACHED batch=4")
    assert read_column(page, "batch") == ["4"]
    stored_row = nb.read(report_directory).set_index(["case", "metric"]).loc[row["case"], "speedup"]
    speedup = [float(row[f"speedup{suffix}"]) for suffix in ("", "_low", "_high")]
    assert speedup == list(stored_row[["value", "low", "high"]])
    assert [row["decoder"] for row in download_rows("mismatch")] == ["'=m.py:wrong"]
    assert [row["note"] for row in download_rows("failed")] == [f"'{MARKUP_TEXT}"]


@pytest.mark.slow
def test_every_metric_has_formula_popover(page):
    page.locator("#cases .every").check()
    page.get_by_label("Formula of tpot_ms").first.click()
    assert "(latency - ttft) / (new tokens - 1)" in page.locator(":popover-open").inner_text()
    page.keyboard.press("Escape")
    assert page.locator("th .formula").evaluate_all("all => all.every(button => button.popoverTargetElement)")


@pytest.mark.slow
def test_decoder_has_same_color_in_table_and_charts(page):
    swatch = page.locator("#cases td", has_text=MARKUP_DECODER).first.locator(".swatch")
    color = swatch.evaluate("swatch => getComputedStyle(swatch).backgroundColor")
    for name in ("speedup", "latency", "memory", "position"):
        shapes = page.locator(f"#{name} svg *")
        assert color in shapes.evaluate_all("all => all.map(shape => getComputedStyle(shape).fill)")


@pytest.mark.slow
def test_footer_has_machine_and_command(page):
    assert "Test CPU, 2 cores, Linux" in page.locator("footer").inner_text()
    command, toml = page.locator("footer pre").all_text_contents()
    assert (command, toml.count("[[cases]]")) == ("nextword-bench run again.toml", 6)


@pytest.mark.slow
def test_single_case_gets_only_applicable_charts(tmp_path):
    directory = write_report(tmp_path / "run", {"model": "日本語$", "new_tokens": 1}, samples=1)
    assert {path.name for path in directory.glob("*.png")} == {"latency.png", "memory.png"}
    assert "**cached takes 2" in (directory / "summary.md").read_text()


@pytest.mark.slow
def test_page_with_500_cases_fits_phone(tmp_path, visit):
    long_names = [f"a/long/way/down/to/the/file/of/decoder{index}.py:f" for index in range(17)]
    grid = {"decoder": ["hf", "cached", "naive", *long_names], "batch": range(1, 26), "new_tokens": 4}
    page = visit(write_report(tmp_path / "run", grid, samples=2) / "index.html", viewport=PHONE)
    assert page.locator("#cases tbody tr").count() == 500
    assert page.locator(".findings li:visible").count() <= 6
    assert page.locator(".leaderboard:visible tbody tr").count() == 4 * 8
    assert max(svg.bounding_box()["height"] for svg in page.locator("figure svg").all()) < PHONE["height"]
    assert page.evaluate(FIND_MISPLACED_TEXTS) == []
    assert not has_horizontal_overflow(page)


@pytest.mark.slow
def test_verdict_page_is_readable_on_phone(tmp_path, visit):
    cases = {record.id: record.case for record in make_run(decoder=["cached", "src/mine.py:decode"]).cases}
    ok_id, regressed_id = cases
    times = {"base": 214, "new": 182, "ratio": 1.3, "low": 1.2, "high": 1.4, "verdict": "regressed"}
    hotspot_name = f"<check> ({'long_directory/' * 6}mine.py)"
    comparison = Comparison(
        base="a",
        new="b",
        finished=datetime(2030, 1, 2, tzinfo=UTC),
        strict=False,
        cases=cases,
        verdicts=[
            Verdict(case=ok_id, metric="latency_ms", verdict="ok"),
            *(Verdict(case=regressed_id, metric=metric, **times) for metric in ("latency_ms", "ttft_ms")),
        ],
        hotspot_deltas=[
            HotspotDelta(
                case=regressed_id,
                kind="function",
                name=hotspot_name,
                base_ms=0,
                new_ms=3,
                base_calls=0,
                new_calls=8,
            )
        ],
        command="nextword-bench compare a b --out c",
    )
    files = dict(render_directory(tmp_path, comparison))
    assert b" | function | +3.00 | 0 to 3.00 | 0 to 8 |" in files["summary.md"]
    (tmp_path / "index.html").write_bytes(files["index.html"])
    page = visit(tmp_path / "index.html", viewport=PHONE)

    assert page.inner_text("h1") == "1 of 2 cases regressed: latency +30.0% in mine.py:decode on gpt2"
    assert page.inner_text("header time") == "2030-01-02 00:00 UTC"
    assert page.inner_text("footer pre") == "nextword-bench compare a b"
    text = page.inner_text("main")
    assert "+30.0% (+20.0% to +40.0%) adjusted for machine drift (unadjusted: 214 to 182, -15.0%)" in text
    assert f"function {hotspot_name}, by 3.00 ms" in text
    assert not re.search(r"t\d+-b\d+", text)
    rows = page.locator("#verdicts tbody tr")
    assert rows.locator("td:nth-child(2)").all_inner_texts() == ["regressed", "ok"]
    assert is_on_first_screen(rows.last)
    assert len(set(rows.evaluate_all("all => all.map(row => getComputedStyle(row).backgroundColor)"))) == 2
    assert page.inner_text("#hotspots .label") == hotspot_name
    assert page.locator(".scroll").evaluate_all("all => all.every(box => box.scrollWidth <= box.clientWidth)")
    assert not has_horizontal_overflow(page)


@pytest.mark.slow
def test_history_identifies_every_run_and_marks_mismatch(tmp_path, monkeypatch, visit):
    monkeypatch.setattr(catalog, "draw_charts", lambda group: islice(draw_history_charts(group), 1))
    grid = {"decoder": ["hf", "cached"], "new_tokens": 1}
    runs = [
        simulate_run(tmp_path / str(day), grid, commit=letter * 40, day=day, samples=1)
        for day, letter in enumerate("abbcde", start=1)
    ]
    run = json.loads((runs[3] / "run.json").read_text())
    run["cases"][1]["status"] = "mismatch"
    (runs[3] / "run.json").write_text(json.dumps(run))
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "out")]) == 0

    page = visit(tmp_path / "out" / "index.html")
    labels = [f"#{number} {letter * 7}" for number, letter in enumerate("abbcde", start=1)]
    assert {*labels, "mismatch"} <= set(page.locator("#history-speedup text").all_text_contents())
    assert page.locator("footer td:first-child").all_inner_texts() == [label[:2] for label in labels]
    assert page.evaluate(FIND_MISPLACED_TEXTS) == []
