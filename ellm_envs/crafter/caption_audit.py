"""What a learned captioner reads, against what the simulator says."""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ellm_envs.crafter_names import SUBJECTS

FACED_PREFIX = "You face "
PLOTTED_CAPTIONS = 17


class Confusion:
    """Counts of (true, read) pairs for facts, transitions and the thing faced; "" stands for no caption."""

    def __init__(self) -> None:
        self.pairs: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)

    def add(self, captions: Sequence[Sequence[str]], transitions: Sequence[str]) -> None:
        """Count one step. Each argument holds the true value, and then the value that was read."""
        true, read = map(set, captions)
        self.pairs["facts"].update((fact if fact in true else "", fact if fact in read else "") for fact in true | read)
        self.pairs["transitions"][tuple(transitions)] += 1
        faced = ([fact for fact in caption if fact.startswith(FACED_PREFIX)] or [""] for caption in captions)
        self.pairs["faced"][tuple(facts[0].removeprefix(FACED_PREFIX).rstrip(".") for facts in faced)] += 1

    def tabulate(self, kind: str) -> dict[str, dict[str, Any]]:
        """Each caption's precision (None if it was never read) and recall (None if it never occurred)."""
        pairs, table = self.pairs[kind], {}
        for name in sorted({name for pair in pairs for name in pair if name}):
            true, read = (sum(count for pair, count in pairs.items() if pair[side] == name) for side in (0, 1))
            precision, recall = (round(pairs[name, name] / count, 4) if count else None for count in (read, true))
            table[name] = {"occurred": true, "precision": precision, "recall": recall}
        return table

    def summarize(self) -> dict[str, Any]:
        summary: dict[str, Any] = {}
        for kind in ("facts", "transitions"):
            summary[kind] = self.tabulate(kind)
            for key in ("precision", "recall"):
                values = [row[key] for row in summary[kind].values() if row[key] is not None]
                summary[f"{kind}_{key}"] = round(float(np.mean(values)), 4) if values else None
        return summary

    def draw(self, axes: Any, kind: str) -> None:
        """The confusion matrix of the captions with the lowest precision or recall."""
        pairs, table = self.pairs[kind], self.tabulate(kind)
        ranked = sorted(table, key=lambda name: min(table[name]["precision"] or 0, table[name]["recall"] or 0))
        names = ["", *sorted(ranked[:PLOTTED_CAPTIONS])]
        counts = np.array([[pairs[true, read] for read in names] for true in names])
        axes.imshow(counts / counts.sum(axis=1, keepdims=True).clip(min=1), cmap="Blues", vmin=0, vmax=2)
        for true, read in zip(*counts.nonzero(), strict=True):
            axes.text(read, true, counts[true, read], ha="center", va="center", fontsize=6)
        axes.set_xticks(range(len(names)), ["nothing", *names[1:]], rotation=90, fontsize=8)
        axes.set_yticks(range(len(names)), ["nothing", *names[1:]], fontsize=8)
        axes.set(xlabel="the captioner reads", ylabel="the simulator says")


class CaptionAudit:
    """Confusions in scattered play and in the agent's own. The simulator's facts are under `info["truth"]`."""

    def __init__(self, caption_states: Callable, caption_transitions: Callable) -> None:
        self.caption_states, self.caption_transitions = caption_states, caption_transitions
        self.confusions = {"scattered": Confusion(), "played": Confusion()}

    def compare(self, name: str, info: dict[str, Any], mask: Any = slice(None)) -> None:
        sources = info["truth"], info
        captions = list(zip(*(self.caption_states(source, SUBJECTS) for source in sources), strict=True))
        transitions = [[text or "" for text in pair] for pair in zip(*map(self.caption_transitions, sources))]
        for index in np.arange(len(captions))[mask]:
            self.confusions[name].add(captions[index], transitions[index])

    def observe_evaluation(self, step: Any) -> None:
        self.compare("played", step.info, step.is_live)

    def report(self, path: Path) -> dict[str, Any]:
        """Print and return each set's precision and recall, and plot its confusion matrices to `path`."""
        figure, summary = Figure(figsize=(13, 13), layout="constrained"), {}
        titles = {"faced": "the thing faced", "transitions": "the worst transitions"}
        for row, (name, confusion) in zip(
            figure.subplots(len(self.confusions), 2), self.confusions.items(), strict=True
        ):
            summary[name] = confusion.summarize()
            print(
                f"Captioner, {name}:", ", ".join(f"{key} {mean}" for key, mean in summary[name].items() if "_" in key)
            )
            for axes, (kind, title) in zip(row, titles.items(), strict=True):
                confusion.draw(axes, kind)
                axes.set_title(f"{name}: {title}")
        figure.savefig(path, dpi=100)
        return summary
