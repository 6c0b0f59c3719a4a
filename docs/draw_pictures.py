"""Draws docs/pictures from the stored results: `make pictures`. It loads no model.

Each picture has a white background of its own, so that it reads on a dark page too.
"""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import specjax
from specjax.engine.display import COLOURS
from specjax.study.cells import CONTROLLED

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "experiments" / "results"
STANDARD_WORKLOAD = RESULTS / "standard_workload.json"
BLUE, ORANGE, GREEN, GREY, INK = "#2a6fbb", "#e08a2e", "#3a9a5c", "#a9b1ba", "#444444"
MONO, MONO_WIDTH = "DejaVu Sans Mono", 0.602  # of a character, over the font's size
STYLE = {"font.size": 10, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
STYLE |= {"axes.titlesize": 10, "axes.titlelocation": "left", "svg.hashsalt": "specjax"}
STYLE |= {"figure.constrained_layout.h_pad": 0.12, "figure.constrained_layout.w_pad": 0.12}
JOBS = {
    "cli | harness | tunix": "The command line, and adapters for lm-evaluation-harness and tunix",
    "benchmark": "specjax bench: exactness and times on a user's own chips",
    "study | distill": "Experiments, check and audit; training drafts. Neither imports the other",
    "runs": "What both need: manifests, resuming, locks, intervals, figures",
    "inputs": "Prompt files, training data, config files and their schema",
    "api": "load, Decoder, requests and chat templates, plan",
    "engine": "Compiled programs, continuous batching, prefix caching, the controller",
    "drafters": "A file or a folder for each method of drafting",
    "models": "Layers, the families that are made of them, and checkpoints",
    "kernels": "The XLA backend, its CPU, GPU and TPU subclasses, and their checks",
    "core": "The five stages, and the protocols of their parts",
    "utils": "Errors, checks of values, atomic files, signals",
}


def stored(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())


def short(model: str) -> str:
    return model.rpartition("/")[2].removesuffix("-Instruct")


def canvas(width: float, height: float) -> Axes:
    """In points, from the top left."""
    axes = Figure((width / 72, height / 72)).add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return axes


def chart(columns: int = 1, height: float = 3.0, **options: Any) -> Any:
    return Figure((8, height), layout="constrained").subplots(1, columns, **options)


def box(axes: Axes, x: float, y: float, width: float, text: str, fill: str, size: float = 9) -> None:
    """`y` is its middle."""
    axes.add_patch(Rectangle((x, y - 10), width, 20, facecolor=fill, edgecolor="#888888", linewidth=0.6))
    axes.text(x + width / 2, y, text, ha="center", va="center", family=MONO, size=size, parse_math=False)


def legend(axes: Axes, x: float, y: float, labels: dict[str, str]) -> None:
    for origin, label in labels.items():
        axes.add_patch(
            Rectangle((x, y - 5), 10, 10, facecolor=COLOURS[origin], edgecolor=GREY, linewidth=0.5)
        )
        axes.text(x + 14, y, label, va="center", size=9, color=INK)
        x += 30 + 4.7 * len(label)


def answer() -> Axes:
    traced, origins = stored(RESULTS / "traced_answer.json"), []
    for _, drafts in pd.DataFrame(traced["drafts"]).groupby("round"):
        path = [0, *drafts.node[drafts.accepted]]
        origins += ["accepted"] * (len(path) - 1) + ["resampled" if path[-1] in {*drafts.parent} else "bonus"]
    width, line, column, placed = 10 * MONO_WIDTH, 0, 0, []
    for text, origin in zip(traced["tokens"], origins, strict=False):
        line, column = (line + 1, 0) if column + len(text) > 80 and text[0] == " " else (line, column)
        placed.append((14 + column * width, 62 + 19 * line, text, origin))
        column += len(text)
    axes = canvas(540, 104 + 19 * line)
    models = f"{short(traced['target'])}, drafted by {short(traced['draft'])}"
    counts = f"{len(traced['tokens'])} tokens in {traced['rounds']} passes of the target"
    axes.text(14, 18, f"{models}: {counts}", va="center", weight="bold", size=9.5)
    axes.text(14, 39, f"> {traced['prompt']}", va="center", family=MONO, color=INK)
    for x, y, text, origin in placed:
        shape = (x, y - 8), len(text) * width, 16
        axes.add_patch(Rectangle(*shape, facecolor=COLOURS[origin], edgecolor="white", linewidth=0.8))
        axes.text(x, y + 3, text, family=MONO, parse_math=False)
    labels = {"accepted": "drafted and accepted", "resampled": "the target's correction"}
    legend(axes, 14, 88 + 19 * line, labels | {"bonus": "the target's bonus token"})
    return axes


def one_round() -> Axes:
    """An invented sentence."""
    axes, drafts = canvas(570, 212), ["is", "blue", "since", "the"]
    fates = ["accepted", "accepted", "resampled", "plain"]
    rows = {
        "1. Draft": ([(x, "") for x in drafts], "Four cheap steps"),
        "2. Verify": (
            [(x, "") for x in [*drafts[:2], "because", "air", "sun"]],
            "The target's choices,\nall from one pass",
        ),
        "3. Accept": (list(zip(drafts, fates, strict=True)), "Up to the first miss"),
        "4. Resample": ([None, None, ("because", "bonus")], "The target's own token"),
        "5. Commit": (
            [("is", "accepted"), ("blue", "accepted"), ("because", "bonus")],
            "Three tokens for one pass",
        ),
    }
    for index, (stage, (tokens, note)) in enumerate(rows.items()):
        y = 22 + 36 * index
        axes.text(12, y, stage, va="center", weight="bold")
        axes.text(96, y, "The sky", va="center", family=MONO, size=9, color=INK)
        for place, token in enumerate(tokens):
            if token:
                box(axes, 144 + 56 * place, y, 52, token[0], COLOURS.get(token[1], "white"))
        axes.text(432, y, note, va="center", size=9, color=INK)
    labels = {"accepted": "accepted", "resampled": "rejected", "plain": "discarded"}
    legend(axes, 144, 197, labels | {"bonus": "from the target"})
    return axes


def tree() -> Axes:
    """One round of the real answer, in which the second branch wins."""
    traced, shown = stored(RESULTS / "traced_answer.json"), 4
    rounds = pd.DataFrame(traced["drafts"])
    drafts = rounds[rounds["round"] == shown]
    before = rounds[rounds["round"] < shown].accepted.sum() + shown - 1
    texts = [x.strip() for x in (traced["tokens"][before - 1], *drafts.text)]
    parents, depths, accepted = [-1, *drafts.parent], [0, *drafts.depth], [True, *drafts.accepted]
    axes, lines = canvas(600, 236), {}

    def place(node: int, line: int) -> int:
        lines[node] = end = line
        for child in (child for child, parent in enumerate(parents) if parent == node):
            end = place(child, end)
        return max(end, line + 1)

    gap, step = min(120 / max(place(0, 0) - 1, 1), 46), 370 / (max(depths) + 1)
    for node, (text, parent, depth) in enumerate(zip(texts, parents, depths, strict=True)):
        x, y, fill = (
            12 + step * depth,
            70 + gap * lines[node],
            COLOURS["accepted" if accepted[node] else "plain"],
        )
        box(axes, x, y, step - 14, text, fill if node else "white", 8)
        if node:
            from_y = 70 + gap * lines[parent]
            axes.plot([x - 14, x - 7, x - 7, x], [from_y, from_y, y, y], color="#888888", linewidth=0.8)
        axes.text(444, 91 + 18 * node, text, ha="right", va="center", family=MONO, size=8)
        axes.text(457 + 18 * node, 78, text, ha="center", va="bottom", family=MONO, size=8, rotation=90)
        seen = [node]
        while parents[seen[-1]] >= 0:
            seen.append(parents[seen[-1]])
        for other in range(len(texts)):
            colour = "#f3f3f3" if other not in seen else GREEN if accepted[node] else GREY
            axes.add_patch(Rectangle((448 + 18 * other, 82 + 18 * node), 17, 17, facecolor=colour))
    axes.text(12, 18, "A tree of seven drafts", weight="bold")
    axes.text(12, 36, "after: …" + "".join(traced["tokens"][before - 6 : before]), size=9, color=INK)
    axes.text(590, 18, "Its mask: what each row attends to", weight="bold", ha="right")
    legend(axes, 12, 220, {"accepted": "the accepted path", "plain": "discarded"})
    return axes


def layers() -> Axes:
    (contract,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    axes = canvas(560, 16 + 24 * len(contract["layers"]))
    for index, layer in enumerate(contract["layers"]):
        names, y = layer.split(" | "), 20 + 24 * index
        for place, name in enumerate(names):
            box(axes, 12 + 174 / len(names) * place, y, 174 / len(names) - 4, name, COLOURS["bonus"])
        axes.text(194, y, JOBS[layer], va="center", size=9, color=INK)
    return axes


def speed() -> Axes:
    """Systems are named as in "specjax int4 plain". Those that answered every prompt are drawn."""
    found, speeds = stored(STANDARD_WORKLOAD), {}
    for system in found["prompts"][-1]["systems"]:
        runs = pd.DataFrame(prompt["systems"][system] for prompt in found["prompts"])
        engine, _, mode = system.rpartition(" ")
        speeds.setdefault(engine, {})[mode] = runs.decoded.sum() / runs.decode_seconds.sum()
    bits = {engine: int(re.findall(r"\d+", f"{engine} 16")[0]) for engine in speeds}
    engines = sorted(speeds, key=lambda engine: (-bits[engine], not engine.startswith("specjax")))
    axes = chart(height=1.1 + 0.5 * len(engines))
    for row, engine in enumerate(engines):
        for mode, shift, alpha in (("plain", -0.2, 0.4), ("speculative", 0.2, 1)):
            if mode in speeds[engine]:
                colour = BLUE if engine.startswith("specjax") else "#6b7480"
                bars = axes.barh(row + shift, speeds[engine][mode], 0.38, color=colour, alpha=alpha)
                axes.bar_label(bars, [f"{speeds[engine][mode]:.1f} {mode}"], padding=4, size=9)
    settings, machine = found["settings"], found["machine"]
    models = f"{short(settings['target'])}, drafted by {short(settings['draft'])}"
    title = f"{models}: {len(found['prompts'])} Spec-Bench prompts"
    axes.set(yticks=range(len(engines)), yticklabels=engines, ylim=(len(engines) - 0.5, -0.5), title=title)
    axes.set_xlabel(f"Greedy tokens a second, on {machine['cores']} cores of an {machine['processor']}")
    axes.margins(x=0.27)
    return axes


def whiskers(cells: pd.DataFrame, column: str = "speedup") -> list[pd.Series]:
    return [cells[column] - cells[f"{column}_low"], cells[f"{column}_high"] - cells[column]]


def tasks() -> Axes:
    cells = specjax.load_run(RESULTS / "spec_bench").summary("category").query("gamma == 4")
    order = cells[cells.temperature == 0].sort_values("speedup").category.tolist()
    panels = chart(2, sharey=True, sharex=True)
    for axes, column, title in zip(
        panels, ("speedup", "end_to_end_speedup"), ("Decoding", "End to end"), strict=True
    ):
        for temperature, shift, colour in ((0, 0.14, BLUE), (1, -0.14, ORANGE)):
            own = cells[cells.temperature == temperature].set_index("category").loc[order]
            rows, label = [row + shift for row in range(len(order))], f"temperature {temperature}"
            axes.errorbar(own[column], rows, xerr=whiskers(own, column), fmt="o", color=colour, label=label)
        axes.axvline(1, color=GREY, linestyle="--")
        axes.set(yticks=range(len(order)), yticklabels=order, title=title, xlabel="Speed-up at gamma 4")
    axes.legend(loc="lower right")
    return axes


def load() -> Axes:
    cells, axes = specjax.load_run(RESULTS / "load").summary(), chart()
    for gamma, label, colour in ((CONTROLLED, 'gamma "auto", the default', BLUE), (4, "gamma 4", ORANGE)):
        own = cells[cells.gamma == gamma]
        axes.errorbar(own.concurrency, own.speedup, whiskers(own), fmt="o-", color=colour, label=label)
    axes.axhline(1, color=GREY, linestyle="--")
    axes.set(xticks=own.concurrency, xlabel="Concurrent requests", ylabel="Speed-up", ylim=(0, None))
    axes.legend()
    return axes


def drafts() -> Axes:
    timed = specjax.load_run(RESULTS / "block_drafts" / "speed-eagle3-dflash-dspark")
    cells = timed.summary().query("draft != 'none'")
    names = {
        "eagle3": "EAGLE-3",
        "dspark": "DSpark",
        "dflash": "DFlash",
        "135M": "SmolLM2-135M",
        "lookup": "Lookup",
    }
    row = cells.draft.map(lambda draft: next(k for k, name in enumerate(names) if name in draft))
    left, right = chart(2, 3.2, sharey=True)
    for verifier, label, shift, colour in (("block", "chain", -0.2, GREY), ("coupled", "tree", 0.2, BLUE)):
        own = cells[(cells.verifier == verifier) & ((cells.draft != "lookup") | (label == "chain"))]
        rows = row[own.index] + shift
        left.bar_label(
            left.barh(rows, own.tokens_per_round, 0.38, color=colour, label=label), fmt="%.2f", padding=3
        )
        bars = right.barh(rows, own.speedup, 0.38, xerr=whiskers(own), color=colour, ecolor=INK)
        right.bar_label(bars, fmt="%.2f", padding=3)
    left.set(yticks=range(len(names)), yticklabels=names.values(), xlabel="Tokens per round", xlim=(0, 3.7))
    right.set(xlabel="Speed-up", xlim=(0, 2), ylim=(len(names) - 0.5, -0.5))
    right.axvline(1, color=INK, linestyle="--", linewidth=0.8)
    left.legend(loc="lower right")
    return left


def rollouts() -> Axes:
    found, axes = stored(RESULTS / "grpo.json"), chart()
    steps = pd.concat([pd.DataFrame(found["history"]).assign(draft="history"), pd.DataFrame(found["heads"])])
    for draft, colour in (("history", BLUE), ("trained head", GREEN), ("frozen head", ORANGE)):
        own = steps[steps.draft == draft]
        axes.plot(own.step, own.tokens / own.rounds, "o-", color=colour, label=draft, markersize=4)
    axes.set(xlabel="Steps of GRPO taken", ylabel="Tokens per round, with 3 drafts", ylim=(1, 4))
    axes.legend(loc="upper left")
    return axes


PICTURES: dict[str, Callable[[], Axes]] = {"round": one_round}
PICTURES |= {x.__name__: x for x in (answer, tree, layers, speed, tasks, load, drafts, rollouts)}


def draw(folder: Path) -> None:
    with matplotlib.rc_context(STYLE):
        for name, picture in PICTURES.items():
            picture().figure.savefig(folder / f"{name}.svg", facecolor="white", metadata={"Date": None})


if __name__ == "__main__":
    draw(ROOT / "docs" / "pictures")
