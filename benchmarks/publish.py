"""Put a run's tables and chart in the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def replace_tables(section: str, tables: str) -> None:
    marked = rf"(<!-- {section} -->\n).*?(<!-- end -->)"
    for page in (DOCS / "benchmarks.md", Path(__file__).parent / "README.md"):
        text = page.read_text()
        page.write_text(re.sub(marked, lambda found: found[1] + tables + found[2], text, count=1, flags=re.S))


def draw_chart(rates: dict[str, dict[str, float]]) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams["svg.fonttype"] = "none"
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(rates), figsize=(11, 2.8), sharey=True, layout="constrained")
    for panel, (workload, found) in zip(panels, rates.items()):
        colours = ["#1f6fb2" if name == "surefeed" else "#aab2ba" for name in found]
        panel.bar_label(panel.barh(list(found), list(found.values()), color=colours), fmt="{:,.0f}", padding=3)
        panel.set(title=f"{workload} (samples/s)", xticks=[], xlim=(0, 1.4 * max(found.values())))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "throughput.svg", metadata={"Date": None})
