"""Measure a model's placements against Housekeep's annotators, without training.

python tools/placement_quality.py
python tools/placement_quality.py --no-average-precision --scenes Benevolence_1_int --episodes 15 53 80 171
"""

import dataclasses

import numpy as np
import tyro

import ellm_dqn_housekeep as ellm
from ellm_envs.housekeep.data import read_scene, read_votes
from ellm_envs.housekeep.home import Home, split_place
from ellm_utils.cli import exit_on_error, require
from ellm_utils.goals_file import Scores
from ellm_utils.language_model import LanguageModel

MIN_VOTES = 6  # of 10, for a place to be correct
Votes = dict[tuple[str, str], int]


@dataclasses.dataclass
class Args:
    """Print the mean average precision, and the success that a flawless robot would have with each way of placing."""

    llm: str = ellm.Args.llm  # a model's name or directory, or its name on the server
    llm_base_url: str | None = None  # ask this OpenAI-compatible server
    average_precision: bool = True  # ask about all 269 objects, which takes some minutes
    scenes: tuple[str, ...] = ()  # report the success in these scenes
    episodes: tuple[int, ...] = (10, 11)  # on these episodes of each
    data_dir: str | None = None  # a directory with Housekeep's files (default: download them)
    cache_dir: str = ellm.Args.cache_dir  # where the model's answers are kept


def compute_average_precision(scores: np.ndarray, is_correct: np.ndarray) -> float:
    """The mean precision at each correct item's score. Tied items count together."""
    return float(np.mean([is_correct[scores >= score].mean() for score in scores[is_correct]]))


def compute_mean_average_precision(scores: Scores, votes: Votes) -> float:
    """Over each object and room with a correct place, of the ranking of that room's furniture."""
    groups: dict[tuple[str, str], list[tuple[float, bool]]] = {}
    for (name, place), count in votes.items():
        room, kind = split_place(place)
        groups.setdefault((name, room), []).append((scores[name][kind], count >= MIN_VOTES))
    columns = [list(map(np.array, zip(*rows, strict=True))) for rows in groups.values()]
    return float(np.mean([compute_average_precision(row, mask) for row, mask in columns if mask.any()]))


def score_by_frequency(votes: Votes) -> Scores:
    """A reference that reads the labels but ignores the object: how often each kind of furniture is correct."""
    labels: dict[str, list[bool]] = {}
    for (_, place), count in votes.items():
        labels.setdefault(split_place(place)[1], []).append(count >= MIN_VOTES)
    return dict.fromkeys((name for name, _ in votes), {kind: float(np.mean(row)) for kind, row in labels.items()})


def measure_home(home: Home, scores: Scores, votes: Votes) -> list[float]:
    """The share of correct placements: among the model's accepted places, at random, and at the commonest place."""
    places = sorted(set(home.places))
    commonest = max(places, key=[place for (_, place), count in votes.items() if count >= MIN_VOTES].count)
    rows = []
    for name, correct in home.correct.items():
        accepted = [place for place in places if scores[name][place] >= ellm.Args.min_score]
        rows.append([np.isin(choices, list(correct)).mean() for choices in (accepted, places, [commonest])])
    return np.mean(rows, axis=0).tolist()


@exit_on_error(ValueError, OSError)
def main(args: Args) -> None:
    require(args.scenes or args.average_precision, "--no-average-precision needs --scenes")
    votes, llm = read_votes(args.data_dir), LanguageModel(args.llm, args.llm_base_url, args.cache_dir)
    homes = {
        f"{scene} {episode}": read_scene(scene, range(episode, episode + 1), args.data_dir)[0][0]
        for scene in args.scenes
        for episode in args.episodes
    }
    if homes:
        print("| Episode | The model's places | A random place | The commonest correct place |\n|---|---|---|---|")
        rows = {
            label: measure_home(home, ellm.score_goals(llm, sorted(home.objects), sorted(set(home.places))), votes)
            for label, home in homes.items()
        }
        for label, row in (rows | {"Mean": np.mean(list(rows.values()), axis=0)}).items():
            print(f"| {label} |", *(f"{share:.2f} |" for share in row))
    if args.average_precision:  # the room's factor is the same for all its furniture, so no room is asked about
        objects, kinds = sorted({name for name, _ in votes}), sorted({split_place(place)[1] for _, place in votes})
        precision = compute_mean_average_precision(ellm.score_goals(llm, objects, kinds), votes)
        reference = compute_mean_average_precision(score_by_frequency(votes), votes)
        print(f"Mean average precision over {len(objects)} objects: {precision:.3f}")
        print(f"With one ranking for all objects, by how often a kind of furniture is correct: {reference:.3f}")


if __name__ == "__main__":
    main(tyro.cli(Args))
