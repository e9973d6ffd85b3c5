"""Show a model's goals for a few Crafter situations, and compare them with the oracle's on many. Nothing is trained.

python tools/goal_quality.py
python tools/goal_quality.py --llm HuggingFaceTB/SmolLM2-360M-Instruct --ask generate --count 40
python tools/goal_quality.py --run runs/first --rewordings tools/rewordings.toml
"""

import dataclasses
import itertools
import json
import random
import time
import tomllib
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
import tyro
from torch.utils._pytree import tree_map

import ellm_dqn_crafter
from ellm_envs.audit import SAMPLE_PERIOD, GoalAudit
from ellm_envs.crafter_names import PHRASES, SUBJECTS
from ellm_envs.statistics import measure_episodes
from ellm_utils.agent import Agent, import_script, load_agent
from ellm_utils.cli import exit_on_error, fail, format_flag, require, validate_args
from ellm_utils.evaluation import Step, play_episodes
from ellm_utils.goals_file import read_scores
from ellm_utils.language_model import LanguageModel

SITUATIONS = Path(__file__).with_name("situations.jsonl")
COLUMN_NAMES = SUBJECTS | {"feasible": PHRASES}
NUMBER_KEYS = ("counts", "daylight", "step")  # of `info`, for the facts that an edited script adds
Situation = dict[str, Any]  # the true names of each kind in COLUMN_NAMES, and any of NUMBER_KEYS


@dataclasses.dataclass
class Args:
    """Precision and recall of goals, with the captions and prompts that the script holds now."""

    script: Path | None = None
    """a copy of ellm_dqn_crafter.py (default: the script of --run, or else ellm_dqn_crafter.py itself)"""
    llm: str | None = None
    """the model's name or directory (default: the script's)"""
    ask: Literal["score", "generate-per-fact", "generate"] | None = None
    """the way of asking (default: the script's)"""
    llm_base_url: str | None = None
    """ask this OpenAI-compatible server"""
    goals_file: str | None = None
    """judge these scores, in place of asking a model"""
    cache_dir: str = ellm_dqn_crafter.Args.cache_dir
    """where the models' answers are kept between runs"""
    rewordings: Path | None = None
    """a TOML file of other prompts for scoring, each a table with `prompt` and `lead_ins`"""
    min_scores: tuple[float, ...] = ()
    """values of --min-score to try (default: the script's)"""
    run: Path | None = None
    """take the situations from 100 episodes of this run's agent (default: the 200 in tools/situations.jsonl)"""
    count: int | None = None
    """use only this many situations"""
    save: Path | None = None
    """write the situations to this new file, in the form of tools/situations.jsonl"""
    examples: int = 3
    """situations whose goals are shown"""


def read_rewordings(path: Path, kinds: list[str]) -> dict[str, tuple[str, dict[str, str]]]:
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
        return {
            name: (table["prompt"], {kind: table["lead_ins"][kind] for kind in kinds}) for name, table in tables.items()
        }
    except (OSError, ValueError, LookupError, TypeError) as error:
        fail(f"cannot read {path}: each table needs a prompt, and lead_ins for {', '.join(kinds)}", error)


def collect_situations(agent: Agent) -> list[Situation]:
    """Every tenth state of the agent's evaluation, in random order."""
    situations: list[Situation] = []

    def record(step: Step) -> None:
        masks = step.info | step.info["truth"]
        for index in (step.is_live & (step.info["step"] % SAMPLE_PERIOD == 0)).nonzero()[0]:
            names = {kind: list(itertools.compress(COLUMN_NAMES[kind], masks[kind][index])) for kind in COLUMN_NAMES}
            numbers = {key: step.info[key][index].tolist() for key in NUMBER_KEYS if key in step.info}
            situations.append(names | numbers | {"target": "".join(names["target"])})

    list(play_episodes(agent.args, agent.load_policy, 100, measure_episodes, [record]))
    random.Random(0).shuffle(situations)
    return situations


def build_info(envs: Any, situations: list[Situation]) -> dict[str, Any]:
    """An `info` with a row for each situation. What they do not record is as at a start, with one of each item."""
    info = tree_map(lambda array: array.repeat(len(situations), axis=0), envs.reset(seed=0)[1])
    for kind, names in COLUMN_NAMES.items():
        info[kind] = np.array([np.isin(names, situation[kind]) for situation in situations])
    info["counts"] = info["carried"].astype(int)
    return info | {key: np.array([each[key] for each in situations]) for key in NUMBER_KEYS if key in situations[0]}


def print_goals(audit: GoalAudit, caption: tuple[str, ...], goals: dict[str, float], feasible: np.ndarray) -> None:
    matches: Any = audit.match_feasible(goals, feasible)
    lists = {
        "feasible": itertools.compress(goals, matches.any(axis=1)),
        "not feasible": itertools.compress(goals, ~matches.any(axis=1)),
        "missed": itertools.compress(itertools.compress(PHRASES, feasible), ~matches.any(axis=0)),
    }
    print(" ".join(caption), *(f"    {name}: {json.dumps(list(texts))}" for name, texts in lists.items()), "", sep="\n")


def judge_goals(script: ModuleType, settings: Any, situations: list[Situation], example_count: int) -> str:
    """Print the first situations' goals, and return a table row from `--min-score` on."""
    start, envs = time.monotonic(), script.make_envs(settings, 1)
    info = build_info(envs, situations)
    llm = LanguageModel(settings.llm, settings.llm_base_url, settings.cache_dir)
    agent = script.Agent(settings, envs, llm)
    if settings.goals_file:
        agent.scores |= read_scores(settings.goals_file, agent.facts)
    elif settings.ask != "generate":
        with llm.exclusive():
            agent.scores |= script.ask_per_fact(agent)
    audit = GoalAudit(agent, PHRASES)
    captions = script.caption_states(info, envs.subjects)
    for index, goals in enumerate(script.suggest_goals(agent, captions, info)):
        audit.compare_with_oracle(goals, info["feasible"][index])
        if index < example_count:
            print_goals(audit, captions[index], goals, info["feasible"][index])
    summary = audit.summarize()
    quality = f"{summary['goal_precision']:.2f} | {summary['goal_recall']:.2f}"
    return f"{settings.min_score} | {quality} | {llm.query_count} | {time.monotonic() - start:.0f}"


def list_settings(args: Args, script: ModuleType) -> list[Any]:
    """The script's `Args` with the given flags, once for each of --min-scores."""
    flags = {name: getattr(args, name) for name in ("llm", "ask", "llm_base_url", "goals_file", "cache_dir")}
    flags = {name: value for name, value in flags.items() if value is not None}
    for name in flags.keys() - script.Args.__dataclass_fields__:
        fail(f"the script has no {format_flag(name)}")
    defaults = script.Args(**flags)
    choices = [dataclasses.replace(defaults, min_score=score) for score in args.min_scores] or [defaults]
    for settings in choices:
        validate_args(settings)
        script.check_args(settings)
    return choices


@exit_on_error(OSError)
def main(args: Args) -> None:
    require(args.count is None or args.count > 0, "--count must be above 0")
    require(args.examples >= 0, "--examples must be at least 0")
    uses_prompts = args.ask != "generate" and not args.goals_file
    require(uses_prompts or not args.rewordings, "--rewordings go with neither --ask generate nor --goals-file")
    agent = load_agent(args.run, args.script) if args.run else None
    require(not agent or agent.envs.subjects == SUBJECTS, f"{args.run} is not a run on Crafter")
    script: Any = import_script(args.script) if args.script else ellm_dqn_crafter
    if agent and hasattr(agent.script, "suggest_goals"):  # a baseline's run supplies only the situations
        script = agent.script
    for name in ("Agent", "ask_per_fact", "caption_states", "check_args", "make_envs", "suggest_goals"):
        require(hasattr(script, name), f"{script.__file__} has no {name}, which ellm_dqn_crafter.py has")

    choices = list_settings(args, script)
    wordings = {"the script's": (script.FACT_PROMPT, script.LEAD_INS)}
    wordings |= read_rewordings(args.rewordings, list(script.LEAD_INS)) if args.rewordings else {}
    recorded = map(json.loads, SITUATIONS.read_text().splitlines())
    situations = (collect_situations(agent) if agent else list(recorded))[: args.count]
    if args.save:
        with args.save.open("x") as file:
            file.writelines(json.dumps(situation) + "\n" for situation in situations)
    rows: list[str] = []
    for (name, wording), settings in itertools.product(wordings.items(), choices):
        script.FACT_PROMPT, script.LEAD_INS = wording
        rows.append(f"| {name} | {judge_goals(script, settings, situations, 0 if rows else args.examples)} |")
    print("| Prompt | `--min-score` | Precision | Recall | Queries | Seconds |\n|---|---|---|---|---|---|")
    print(*rows, f"\nOver {len(situations)} situations. Cached answers are not counted as queries.", sep="\n")


if __name__ == "__main__":
    main(tyro.cli(Args))
