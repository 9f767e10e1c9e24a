"""The chart and the summary table of docs/performance.md show benchmarks/results.json."""

from xml.etree import ElementTree

from benchmarks.chart import CHART_PATH, PAGE_PATH, format_bars, format_table


def test_chart_matches_results():
    texts = {element.text for element in ElementTree.parse(CHART_PATH).iter()}
    assert format_bars()
    for bar in format_bars():
        assert set(bar) <= texts, "run `make chart`"


def test_summary_table_matches_results():
    assert f"{format_table()}\n" in PAGE_PATH.read_text("utf-8"), "run `make chart`"
