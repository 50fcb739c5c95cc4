from xml.etree import ElementTree

import pytest

from benchmarks.chart import Result, draw, read_results

PAGE = """
| Model | Tokens |
|---|---|
| Another table | 1 |

| Model | Row | Moray | vLLM | Ratio |
|---|---|--:|--:|--:|
| A & B, in FP8 | **headline** | **3,000** | 1,000 | **3.00** |
| | `pp512` | 7 | | |
| | 1 | 50 | 100 | 0.50 |

| Later | 1 | 2 | 3 | 4 |
"""


def test_bars_have_the_tables_ratios():
    results = read_results(PAGE)
    assert results == [Result("A & B", "headline", 3000, 1000), Result("A & B", "1", 50, 100)]
    bars = ElementTree.fromstring(draw(results)).findall("{*}rect")[2:]  # After the legend's two.
    lengths = [float(bar.get("width")) for bar in bars]
    assert [length / lengths[1] for length in lengths] == pytest.approx([3, 1, 0.5, 1], rel=0.01)


def test_a_page_without_the_table_is_refused():
    with pytest.raises(ValueError, match="no table has the columns"):
        read_results(PAGE.replace("vLLM", "Peer"))
