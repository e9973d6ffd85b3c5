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
from typing import Any, Literal

import numpy as np
import tyro

import ellm_dqn_crafter as ellm
from ellm_envs.audit import SAMPLE_PERIOD, GoalAudit
from ellm_envs.crafter_names import PHRASES, SUBJECTS
from ellm_envs.statistics import measure_episodes
from ellm_utils.agent import load_agent
from ellm_utils.cli import exit_on_error, fail, require, validate_args
from ellm_utils.evaluation import Step, play_episodes
from ellm_utils.goals_file import load_scores
from ellm_utils.language_model import LanguageModel

SITUATIONS = Path(__file__).with_name("situations.jsonl")
COLUMN_NAMES = SUBJECTS | {"feasible": PHRASES}
Situation = dict[str, Any]  # the true names of each kind in COLUMN_NAMES


@dataclasses.dataclass
class Args:
    """Precision and recall of goals, with the prompts that ellm_dqn_crafter.py holds now."""

    llm: str = ellm.Args.llm
    """the model's name or directory"""
    ask: Literal["score", "generate-per-fact", "generate"] = "score"
    """the way of asking, as in the script"""
    llm_base_url: str | None = None
    """ask this OpenAI-compatible server"""
    goals_file: str | None = None
    """judge these scores, in place of asking a model"""
    cache_dir: str = ellm.Args.cache_dir
    """where the models' answers are kept between runs"""
    rewordings: Path | None = None
    """a TOML file of other prompts for scoring, each a table with `prompt` and `lead_ins`"""
    min_scores: tuple[float, ...] = (ellm.Args.min_score,)
    """values of the script's --min-score to try"""
    run: Path | None = None
    """take the situations from 100 episodes of this run's agent (default: the 200 in tools/situations.jsonl)"""
    count: int | None = None
    """use only this many situations"""
    save: Path | None = None
    """write the situations to this new file, in the form of tools/situations.jsonl"""
    examples: int = 3
    """situations whose goals are shown"""


def read_rewordings(path: Path) -> dict[str, tuple[str, dict[str, str]]]:
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
        return {
            name: (table["prompt"], {kind: table["lead_ins"][kind] for kind in ellm.LEAD_INS})
            for name, table in tables.items()
        }
    except (OSError, ValueError, LookupError, TypeError) as error:
        fail(f"cannot read {path}: each table needs a prompt, and lead_ins for {', '.join(ellm.LEAD_INS)}", error)


def collect_situations(run_directory: Path) -> list[Situation]:
    """Every tenth state of the run's evaluation, in random order."""
    agent, situations = load_agent(run_directory), list[Situation]()
    require(agent.envs.subjects == SUBJECTS, f"{run_directory} is not a run on Crafter")

    def record(step: Step) -> None:
        masks = step.info | step.info["truth"]
        for index in (step.is_live & (step.info["step"] % SAMPLE_PERIOD == 0)).nonzero()[0]:
            names = {kind: list(itertools.compress(COLUMN_NAMES[kind], masks[kind][index])) for kind in COLUMN_NAMES}
            situations.append(names | {"target": "".join(names["target"])})

    list(play_episodes(agent.args, agent.load_policy, 100, measure_episodes, record))
    random.Random(0).shuffle(situations)
    return situations


def build_masks(situations: list[Situation]) -> dict[str, np.ndarray]:
    return {kind: np.array([np.isin(names, each[kind]) for each in situations]) for kind, names in COLUMN_NAMES.items()}


def print_goals(audit: GoalAudit, caption: ellm.Caption, goals: ellm.Goals, feasible: np.ndarray) -> None:
    matches: Any = audit.match_feasible(goals, feasible)
    lists = {
        "feasible": itertools.compress(goals, matches.any(axis=1)),
        "not feasible": itertools.compress(goals, ~matches.any(axis=1)),
        "missed": itertools.compress(itertools.compress(PHRASES, feasible), ~matches.any(axis=0)),
    }
    print(" ".join(caption), *(f"    {name}: {json.dumps(list(texts))}" for name, texts in lists.items()), "", sep="\n")


def judge_goals(settings: ellm.Args, masks: dict[str, np.ndarray], example_count: int) -> str:
    """Print the first situations' goals, and return a table row from `--min-score` on."""
    start, captions = time.monotonic(), ellm.caption_states(masks, SUBJECTS)
    llm = LanguageModel(settings.llm, settings.llm_base_url, settings.cache_dir)
    phrase_encoder = ellm.TextEncoder(settings, PHRASES, None)
    scores = load_scores(settings.goals_file, {}, list(ellm.get_facts(masks, SUBJECTS)))
    if scores is None and settings.ask != "generate":
        with llm.exclusive():
            scores = ellm.ask_per_fact(settings, llm, phrase_encoder)
    goal_source = ellm.GoalSource(settings, scores or {}, llm)
    audit = GoalAudit(ellm.GoalReward(settings, phrase_encoder, goal_source, 1).match_goal, ellm.PHRASES)
    for index, goals in enumerate(goal_source.suggest_goals(captions, masks)):
        audit.compare_with_oracle(goals, masks["feasible"][index])
        if index < example_count:
            print_goals(audit, captions[index], goals, masks["feasible"][index])
    summary = audit.summarize()
    quality = f"{summary['goal_precision']:.2f} | {summary['goal_recall']:.2f}"
    return f"{settings.min_score} | {quality} | {llm.query_count} | {time.monotonic() - start:.0f}"


@exit_on_error(OSError)
def main(args: Args) -> None:
    require(args.count is None or args.count > 0, "--count must be above 0")
    require(args.examples >= 0 and args.min_scores, "--examples must be at least 0, and --min-scores not empty")
    uses_prompts = args.ask != "generate" and not args.goals_file
    require(uses_prompts or not args.rewordings, "--rewordings go with neither --ask generate nor --goals-file")
    shared = {name: getattr(args, name) for name in ("llm", "ask", "llm_base_url", "goals_file", "cache_dir")}
    choices = [ellm.Args(**shared, min_score=min_score) for min_score in args.min_scores]
    for settings in choices:
        validate_args(settings)
        ellm.check_args(settings)
    wordings = {"the script's": (ellm.FACT_PROMPT, ellm.LEAD_INS)}
    wordings |= read_rewordings(args.rewordings) if args.rewordings else {}
    recorded = map(json.loads, SITUATIONS.read_text().splitlines())
    situations = (collect_situations(args.run) if args.run else list(recorded))[: args.count]
    if args.save:
        with args.save.open("x") as file:
            file.writelines(json.dumps(situation) + "\n" for situation in situations)
    masks, rows = build_masks(situations), list[str]()
    for (name, wording), settings in itertools.product(wordings.items(), choices):
        ellm.FACT_PROMPT, ellm.LEAD_INS = wording
        rows.append(f"| {name} | {judge_goals(settings, masks, 0 if rows else args.examples)} |")
    print("| Prompt | `--min-score` | Precision | Recall | Queries | Seconds |\n|---|---|---|---|---|---|")
    print(*rows, f"\nOver {len(situations)} situations. Cached answers are not counted as queries.", sep="\n")


if __name__ == "__main__":
    main(tyro.cli(Args))
