"""Draws docs/programs.svg from the table of whole programs in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
TITLE = "The time that symwin adds to a step, as a share of what NCCL adds"
# The background is transparent, so these must show on white and on black.
INK, COLOURS = "#7f7f7f", ("#3f8fd2", "#d9822b")


def published_shares() -> dict[str, dict[str, float]]:
    """The shares of what is added to the bare model, by number of ranks and then by program."""
    page = (DOCS / "performance.md").read_text()
    table = re.search(r"^\| work \| ranks \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    if not table:
        raise SystemExit("docs/performance.md has no table of whole programs")
    shares: dict[str, dict[str, float]] = {}
    for row in table[1].splitlines():
        work, ranks, *_, share, _ = (cell.strip() for cell in row.split("|")[1:-1])
        if share not in ("", "noise"):
            shares.setdefault(ranks, {})[work] = float(share)
    return shares


def main() -> None:
    import matplotlib.pyplot as plt

    shares = published_shares()
    works = list(max(shares.values(), key=len))
    inked = ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", **dict.fromkeys(inked, INK)})
    figure, panels = plt.subplots(
        1, len(shares), sharex=True, sharey=True, figsize=(7.5, 3), layout="constrained"
    )
    for panel, (ranks, by_work) in zip(panels, shares.items(), strict=True):
        values = list(by_work.values())
        colours = [COLOURS[value > 1] for value in values]
        bars = panel.barh(list(map(works.index, by_work)), values, color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3)
        for work in (work for work in works if work not in by_work):
            panel.text(0.02, works.index(work), "within the noise", verticalalignment="center")
        panel.axvline(1, color=INK, linewidth=0.8, linestyle=":", zorder=0)
        panel.set_xticks([0, 1], ["0", "NCCL"])
        panel.set_title(f"{ranks} ranks that share one GPU", fontsize="medium")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.15)
    panels[0].set_yticks(range(len(works)), works)
    panels[0].invert_yaxis()
    figure.suptitle(f"{TITLE} (shorter is faster)", fontsize="medium")
    figure.savefig(
        DOCS / "programs.svg", transparent=True, metadata={"Date": None, "Creator": None}
    )
    print(f"![{TITLE}](programs.svg)")


if __name__ == "__main__":
    main()
