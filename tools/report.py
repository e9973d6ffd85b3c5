"""Turn run directories into learning curves, achievement bars, goal audits and Markdown tables.

python tools/report.py runs --out report
python tools/report.py results/crafter.json --out report
python tools/report.py results --against false_negatives false_positives
"""

import collections
import dataclasses
import html
import json
import math
import re
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib import rcParams, rcsetup
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from pydantic_core import from_json

from ellm_envs.crafter_names import RULES, SAME_ACTION
from ellm_envs.housekeep.data import read_votes
from ellm_utils.files import read_json
from ellm_utils.identity import CONTENT_PREFIX, compute_digest
from ellm_utils.migration.headers import migrate_result, migrate_summary

Result = dict[str, Any]  # one run: its name, seed, settings, identity, summary, learning curve and scores
Arms = dict[str, list[Result]]  # runs that differ only in their seeds, by label

FORMAT_VERSION = 1
HEADER_KEYS = ("script", "script_file", "script_hash", "env", "args", "settings", "identity")
CURVE_POINTS = 40
KINDS = ("good", "out of context", "nonsense", "impossible")
SKILLS = {pair: SAME_ACTION.get(pair, pair) for pair in (*RULES, "sleep")}


@dataclasses.dataclass
class Args:
    """Runs are pooled only if their settings, code, goals, world and guide are the same."""

    paths: tyro.conf.Positional[tuple[Path, ...]]
    """run directories, their parents, or results.json files of earlier reports; or one directory of such files"""
    out: Path = Path("report")
    """directory for report.md, its figures and results.json"""
    against: tuple[str, ...] = ()
    """also plot the final result against each of these settings, such as false_negatives"""
    ignore_code: bool = False
    """pool runs even if their code differs"""
    data_dir: str | None = None
    """a directory with Housekeep's files, for the annotators' votes (default: download them)"""


def read_episodes(path: Path) -> np.ndarray:
    """Each episode's step, length, and success rate or achievement count. Shape (episodes, 3)."""
    with path.open("rb") as log:
        records = [from_json(line) for line in log if line.rstrip().endswith(b"}")]  # 3x faster than json.loads
    achievement_keys = [key for key in set().union(*records) if key.startswith("achievement_")]
    rows = []
    for record in records:
        achievement_count = sum(map(bool, map(record.get, achievement_keys)))
        rows.append((record["step"], record["length"], record.get("success_rate", achievement_count)))
    return np.reshape(rows, (-1, 3))


def read_scores(directory: Path, digest: str) -> dict[str, Any]:
    """The run's table of scores. If goals.json was edited since, the checkpoint still has it."""
    scores = read_json(directory / "goals.json")
    if compute_digest(scores) != digest:
        from ellm_utils.checkpoint import read_checkpoint  # importing torch takes seconds

        return read_checkpoint(directory)["scores"]
    return scores


def read_run(directory: Path) -> Result | None:
    """An evaluated run in brief, or None."""
    if not (directory / "summary.json").exists():
        return None
    summary = json.loads((directory / "summary.json").read_bytes())
    summary = migrate_summary(summary, read_json(directory / "config.json"), read_json(directory / "goals.json"))
    header = {key: summary.pop(key, None) for key in HEADER_KEYS}
    args, identity = header["args"], header["identity"]
    if summary["steps"] < args["total_timesteps"]:
        return None
    episodes = read_episodes(directory / "episodes.jsonl")
    steps, lengths, scores = episodes[episodes[:, 0] <= summary["steps"]].T
    # A point spans the longest episode of every environment; else some would hold only episodes that ended early.
    points = np.clip(summary["steps"] // (args["num_envs"] * lengths.max(initial=1)), 1, CURVE_POINTS)
    edges = np.linspace(0, summary["steps"], int(points) + 1)
    sums, counts = (np.histogram(steps - 1, edges, weights=weights)[0] for weights in (scores, None))
    settings = header["settings"] | {"script": header["script"], "total_timesteps": summary["steps"]}
    del settings["seed"]
    table = identity["goals"] or compute_digest({})
    if "match_accuracy" in summary:  # only Housekeep's audit reads the scores themselves
        table = read_scores(directory, identity["goals"])
    arm_name = directory.parent.name if directory.name == f"seed{args['seed']}" else ""
    return {
        "name": args.get("exp_name") or arm_name,
        "script_file": header["script_file"],
        "seed": args["seed"],
        "settings": settings,
        "identity": identity,
        "summary": summary,
        "curve": [[int(edges[i + 1]), round(sums[i] / counts[i], 3)] for i in counts.nonzero()[0]],
        "scores": table,
    }


def read_results(paths: tuple[Path, ...]) -> tuple[list[Result], list[Path]]:
    """The finished runs, and the directories of the others."""
    results, unfinished = [], []
    for path in paths:
        sources = [path] if path.is_file() else sorted(config.parent for config in path.rglob("config.json"))
        if not sources:
            sys.exit(f"error: there is no run in {path}")
        for source in sources:
            try:
                if source.is_file():
                    saved = json.loads(source.read_bytes())
                    if saved["format_version"] != FORMAT_VERSION:
                        raise ValueError(f"it is in format {saved['format_version']}, not {FORMAT_VERSION}")
                    results += [migrate_result(result) | {"source": source} for result in saved["runs"]]
                elif result := read_run(source):
                    results.append(result | {"source": source})
                else:
                    unfinished.append(source)
            except (OSError, ValueError, LookupError, TypeError) as error:
                sys.exit(f"error: cannot read {source} ({error!r})")
    return results, unfinished


def deduplicate_seeds(runs: list[Result]) -> list[Result]:
    """A run that was repeated counts once. If it came out otherwise, as on another CPU, the user must choose."""

    def get_outcome(run: Result) -> list[Any]:
        return [run["curve"], *map(run["summary"].get, ("achievement_rates", "success_rate"))]

    by_seed: dict[int, Result] = {}
    for run in runs:
        first = by_seed.setdefault(run["seed"], run)
        if get_outcome(first) != get_outcome(run):
            both = f"{first['source']} and {run['source']}"
            sys.exit(f"error: {both} have the same settings and seed ({run['seed']}), but other results; leave one out")
    return [by_seed[seed] for seed in sorted(by_seed)]


def get_traits(result: Result, ignore_code: bool) -> dict[str, Any]:
    """Everything that must be equal for two runs to be seeds of one method."""
    settings, scores = result["settings"], result["scores"]
    identity = result["identity"]
    traits = dict(settings)
    traits["goals_table"] = (scores if isinstance(scores, str) else compute_digest(scores))[:8]
    traits["world"] = identity["world"][:8]
    if guide := identity["guide"]:
        digest = compute_digest(guide | {"code": None} if ignore_code else guide)[:8]
        traits["guide"] = f"{guide['script']}@{guide['steps']}:{digest}"
    if not ignore_code:
        traits["code"] = "+".join(identity["code"])
    return {"exp_name": None} | traits


def pool_runs(results: list[Result], ignore_code: bool = False) -> Arms:
    """Group the runs. A label is a group's name or script, and the traits in which it departs from its peers."""
    groups: Arms = collections.defaultdict(list)
    for result in results:
        traits = get_traits(result, ignore_code)
        groups[json.dumps(traits | {"script": None}, sort_keys=True)].append(result | {"traits": traits})
    firsts = [runs[0] for runs in groups.values()]
    arms: Arms = {}
    for runs in groups.values():
        name, traits = runs[0].get("name"), runs[0]["traits"]
        if name:
            peers = [run["traits"] for run in firsts if run.get("name") == name]
        else:
            peers = [run["traits"] for run in firsts if run["traits"]["script"] == traits["script"]]
        departures = [
            f"{key}={value}"
            for key, value in traits.items()
            if key not in ("exp_name", "script") and 2 * [peer.get(key) for peer in peers].count(value) <= len(peers)
        ]
        label = " ".join([name or Path(runs[0].get("script_file") or traits["script"]).stem, *departures])
        while label in arms:
            label += " (other settings)"
        arms[label] = deduplicate_seeds(runs)
    return arms


def compute_interval(values: Any) -> np.ndarray:
    """The 95% bootstrap interval of the mean over the first axis."""
    draws = np.random.default_rng(0).integers(len(values), size=(2000, len(values)))
    return np.percentile(np.asarray(values)[draws].mean(axis=1), [2.5, 97.5], axis=0)


def format_table(*rows: Any) -> str:
    """Markdown, in which a model's or a user's words stay text."""
    lines = [
        "| "
        + " | ".join(
            re.sub(r"([\\|*_`\[\]])", r"\\\1", html.escape(" ".join(str(cell).split()), False)) for cell in row
        )
        + " |"
        for row in rows
    ]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def create_axes(rows: int, xlabel: str) -> Any:
    axes = Figure(figsize=(8, 2 + 0.22 * rows), layout="constrained").subplots()
    axes.set_xlabel(xlabel)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save_figure(axes: Any, path: Path) -> str:
    """Save the figure that holds these axes, under one legend for all its panels."""
    figure = axes.figure
    handles = {
        label: handle for each in figure.axes for handle, label in zip(*each.get_legend_handles_labels(), strict=True)
    }
    labels = [textwrap.fill(label, 110) for label in handles]
    columns = min(3, 120 // (10 + max(map(len, labels), default=0))) or 1
    legend = figure.legend(
        handles.values(), labels, loc="outside lower center", frameon=False, fontsize=8, ncols=columns
    )
    for text in legend.get_texts() + axes.get_yticklabels():
        text.set_parse_math(False)
    figure.savefig(path, dpi=110)
    return f"![{path.stem}]({path.name})"


def group_by_task(arms: Arms) -> dict[str, Arms]:
    """The arms of each downstream task or Housekeep episode, their labels less the ending that names it."""
    tasks: dict[str, Arms] = collections.defaultdict(dict)
    for label, runs in arms.items():
        task, scene, episode = map(runs[0]["settings"].get, ("task", "scene", "episode"))
        panel = tasks[" ".join(str(part) for part in (task, scene, scene and episode) if part is not None)]
        short = label.removesuffix(f"-{scene}").removesuffix(f"-{episode if scene else task}")
        panel[label if short in arms else short] = runs
    return tasks


def format_evaluations(arms: Arms, key: str) -> str:
    """The final evaluations, and for downstream tasks how soon each seed succeeded half of the time."""
    rows = [["Runs", "Steps", "Seeds", key, "95% interval", "Each seed"]]
    for label, runs in arms.items():
        values = [run["summary"][key] for run in runs]
        spread = "{:.2f} to {:.2f}".format(*compute_interval(values)) if len(runs) > 1 else ""
        each = [f"{run['seed']}: {value:.2f}" for run, value in zip(runs, values, strict=True)]
        halves = [
            f" (half at {half:,})" if (half := run["summary"].get("steps_to_half_success")) else "" for run in runs
        ]
        each = [seed + half for seed, half in zip(each, halves, strict=True)]
        rows.append(
            [
                label,
                f"{runs[0]['summary']['steps']:,}",
                str(len(runs)),
                f"{np.mean(values):.2f}",
                spread,
                ", ".join(each),
            ]
        )
    return format_table(*rows)


def plot_learning_curves(arms: Arms, key: str, out: Path) -> str:
    """A panel for each task. A guide helps in training, so a downstream task shows its evaluations instead."""
    tasks, cycle = group_by_task(arms), (rcsetup.cycler(linestyle=["-", "--", ":"]) * rcParams["axes.prop_cycle"])()
    styles: dict[str, Any] = collections.defaultdict(lambda: next(cycle))
    columns = min(len(tasks), 2 if len(tasks) <= 4 else 5)
    rows = math.ceil(len(tasks) / columns)
    height = 2.2 + 2 * rows + 0.22 * max(map(len, tasks.values()))
    figure = Figure(figsize=(max(8, 2.6 * columns), height), layout="constrained")
    for i, (task, panel) in enumerate(tasks.items(), 1):
        axes, evaluated = figure.add_subplot(rows, columns, i), False
        for label, runs in panel.items():
            evaluated = "evaluations" in runs[0]["summary"]
            points = [run["summary"]["evaluations"] if evaluated else run["curve"] for run in runs]
            if steps := [step for step, _ in min(points, key=len)]:  # seeds may differ in their points
                curves = [np.interp(steps, *np.transpose(each)) for each in points]
                axes.plot(steps, np.mean(curves, axis=0), label=f"{label} (seeds: {len(runs)})", **styles[label])
                axes.fill_between(
                    steps, *compute_interval(curves), color=styles[label]["color"], alpha=0.2, linewidth=0
                )
            elif evaluated:  # it ended before its first evaluation, as a pretrained agent that is only measured does
                result = np.mean([run["summary"][key] for run in runs])
                axes.axhline(result, label=f"{label} (seeds: {len(runs)})", **styles[label] | {"linestyle": ":"})
        ylabel = f"{key.replace('_', ' ')}, in {'evaluation' if evaluated else 'training'}"
        axes.set(xlabel="steps", ylabel=ylabel if i % columns == 1 % columns else "")
        axes.set(ylim=(-0.03, 1.03) if key == "success_rate" else (0, None))
        axes.set_title(task, fontsize=10, parse_math=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    return save_figure(axes, out / f"{key}.png")


def plot_against_setting(arms: Arms, key: str, setting: str, out: Path) -> str:
    """The final evaluations against one setting: a line for each set of runs that differ in nothing else."""
    lines, axes = collections.defaultdict(list), create_axes(8, setting.replace("_", " "))
    for label, runs in arms.items():
        others, values = runs[0]["traits"].copy(), [run["summary"][key] for run in runs]
        if type(value := others.pop(setting, None)) in (int, float):
            lines[json.dumps(others | {"exp_name": None}, sort_keys=True)].append(
                (value, np.mean(values), *compute_interval(values), label)
            )
    for points in lines.values():
        if len(points) > 1:
            x, mean, low, high, labels = zip(*sorted(points), strict=True)
            axes.errorbar(x, mean, abs(np.subtract([low, high], mean)), marker="o", label=", ".join(labels))
    if not axes.lines:
        return ""
    axes.set(ylabel=key.replace("_", " "), ylim=(0, None))
    return save_figure(axes, out / f"{setting}.png")


def plot_achievement_rates(arms: Arms, out: Path) -> str:
    """The commonest achievements come first."""
    every = [run["summary"]["achievement_rates"] for runs in arms.values() for run in runs]
    names = sorted(every[0], key=lambda name: -sum(rates[name] for rates in every))
    axes, positions = create_axes(12 + len(arms) // 3, ""), np.arange(len(names))
    axes.figure.set_figwidth(max(8, 1.6 * len(arms)))
    for i, (label, runs) in enumerate(arms.items()):
        rates = np.array([[run["summary"]["achievement_rates"][name] for name in names] for run in runs])
        errors = abs(compute_interval(rates) - rates.mean(axis=0))
        style = dict(align="edge", error_kw={"lw": 0.6}, hatch="///" * (i // 10))  # there are ten colours
        axes.bar(
            positions + 0.8 * i / len(arms), rates.mean(axis=0), 0.8 / len(arms), yerr=errors, label=label, **style
        )
    axes.set_xticks(
        positions + 0.4, [name.replace("_", " ") for name in names], rotation=45, ha="right", rotation_mode="anchor"
    )
    axes.set(ylabel="share of evaluation episodes", xlim=(-0.2, len(names)))
    return save_figure(axes, out / "achievements.png")


def compute_goal_shares(runs: list[Result]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The shares of KINDS among suggested and among rewarded goals, and the skills that no suggestion matched."""
    sums, matched = {"suggested": np.zeros(4), "rewarded": np.zeros(4)}, set()
    for counts in (counts for run in runs for counts in run["summary"]["goals"].values()):
        skills = {SKILLS[phrase] for phrase in counts["matches"] if phrase in SKILLS}
        suggested, feasible = counts.get("suggested", 0), counts.get("feasible", 0)
        sums["suggested"][[0, 1 if skills else 2 if counts["matches"] else 3]] += feasible, suggested - feasible
        sums["rewarded"][0 if skills else 2] += counts.get("rewarded", 0)
        matched |= skills
    return {event: row / max(row.sum(), 1) for event, row in sums.items()}, sorted(set(SKILLS.values()) - matched)


def write_crafter_audit(arms: Arms, out: Path) -> list[str]:
    rows: list[tuple] = [("Runs", "Goals", *KINDS, "Skills never suggested")]
    bars = {}
    for label, runs in arms.items():
        shares, never = compute_goal_shares(runs)
        suggested, rewarded = ([f"{share:.0%}" for share in row] for row in shares.values())
        rows.append((label, "suggested", *suggested, ", ".join(never) or "none"))
        rows.append((label, "rewarded", rewarded[0], "", rewarded[2], "", ""))  # the other kinds cannot be rewarded
        for event, row in shares.items():
            bars[textwrap.fill(f"{label}: {event}", 50)] = row
    axes, stacked = create_axes(3 * len(bars) + 3, "share of goals"), np.array(list(bars.values()))
    for i, kind in enumerate(KINDS):
        axes.barh(list(bars), stacked[:, i], left=stacked[:, :i].sum(axis=1), label=kind)
    axes.invert_yaxis()
    return [format_table(*rows), save_figure(axes, out / "goals.png")]


def write_housekeep_audit(arms: Arms, votes: dict[tuple[str, str], int], out: Path) -> list[str]:
    """Where the model and the annotators disagree. A pair that they were not asked about has no votes."""
    rows: list[tuple] = [("Runs", "Object", "Place", "Model's score", "Votes of 10", "Suggested", "Rewarded")]
    axes = create_axes(10 + len(arms), "annotators who would keep the object there (6 make it correct)")
    for label, runs in arms.items():
        pairs = [
            (name, place, score, votes.get((name, place), 0))
            for name, row in runs[0]["scores"].items()
            for place, score in row.items()
        ]
        axes.scatter([pair[3] for pair in pairs], [pair[2] for pair in pairs], 12, alpha=0.6, label=label)
        for name, place, score, count in pairs:
            if (score >= runs[0]["settings"].get("min_score", 1)) != (count >= 6):
                goals = [
                    run["summary"]["goals"].get(f"place {name} on {place}", {})
                    for run in runs
                    if run["summary"].get("goals")
                ]
                events = [
                    sum(goal.get(event, 0) for goal in goals) if goals else "" for event in ("suggested", "rewarded")
                ]
                rows.append((label, name, place, score, count, *events))
    axes.set_ylabel("the model's score")
    return [format_table(*rows), save_figure(axes, out / "disagreements.png")]


def write_report(args: Args, out: Path) -> set[str]:
    """Write the files to `out`. Return those of --against that could be plotted."""
    results, unfinished = read_results(args.paths)
    if not results:
        sys.exit(f"error: none of the {len(unfinished)} runs is finished")
    arms = pool_runs(results, args.ignore_code)

    def select_arms(*keys: str) -> Arms:
        return {
            label: runs
            for label, runs in arms.items()
            if all(run["summary"].get(key) not in (None, {}) for run in runs for key in keys)
        }

    real_homes = {
        label: runs
        for label, runs in select_arms("match_accuracy").items()
        if not re.search(rf"^$|^{CONTENT_PREFIX}|\.toml$", (runs[0]["settings"].get("scene") or "").lower())
    }
    votes = read_votes(args.data_dir) if real_homes else {}
    parts = ["# Report"]
    if unfinished:
        parts.append(format_table(["Unfinished, and left out"], *([directory] for directory in unfinished)))
    if crafter := select_arms("achievement_rates"):
        key = "achievements_per_episode"
        parts += ["## Achievements", format_evaluations(crafter, key), plot_learning_curves(crafter, key, out)]
        parts.append(plot_achievement_rates(crafter, out))
    if tasks := select_arms("success_rate"):
        key = "success_rate"
        parts += ["## Success", format_evaluations(tasks, key), plot_learning_curves(tasks, key, out)]
    final = (crafter, "achievements_per_episode") if crafter else (tasks, "success_rate")
    plots = {setting: plot_against_setting(*final, setting.replace("-", "_"), out) for setting in args.against}
    parts += filter(None, plots.values())
    if audited := select_arms("achievement_rates", "goals"):
        parts += ["## Goals on Crafter", *write_crafter_audit(audited, out)]
    if real_homes:
        parts += ["## The model against Housekeep's annotators", *write_housekeep_audit(real_homes, votes, out)]
    (out / "report.md").write_text("\n\n".join(parts) + "\n", "utf-8")
    stored = [
        {key: value for key, value in run.items() if key not in ("source", "traits")}
        for runs in arms.values()
        for run in runs
    ]
    runs = ",\n".join(map(json.dumps, stored))
    (out / "results.json").write_text(f'{{"format_version": {FORMAT_VERSION}, "runs": [\n{runs}\n]}}\n')
    print(*parts, sep="\n\n", end="\n\n")
    return {setting for setting, plot in plots.items() if plot}


def publish_report(args: Args) -> set[str]:
    """Write the report elsewhere first, so that a failure leaves no part of it, and an earlier report stays whole."""
    parent = next(directory for directory in (args.out.resolve(), *args.out.resolve().parents) if directory.is_dir())
    try:
        with tempfile.TemporaryDirectory(dir=parent) as staging_directory:
            plotted_settings = write_report(args, Path(staging_directory))
            args.out.mkdir(parents=True, exist_ok=True)
            for file in Path(staging_directory).iterdir():
                file.replace(args.out / file.name)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write the report to {args.out} ({error})")
    print(f"Files are in {args.out}")
    return plotted_settings


def main(args: Args) -> None:
    """One report; or, for a directory that holds results files and no run, one for each file."""
    reports = [args]
    if len(args.paths) == 1 and not any(args.paths[0].rglob("config.json")):
        files = sorted(file for file in args.paths[0].glob("*.json") if file.name != "goals.json")
        reports = [dataclasses.replace(args, paths=(file,), out=args.out / file.stem) for file in files] or reports
    if missing := set(args.against).difference(*map(publish_report, reports)):
        sys.exit(f"error: --against {min(missing)} is not a number in which alone some of the runs differ")


if __name__ == "__main__":
    main(tyro.cli(Args))
