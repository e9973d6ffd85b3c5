"""Reading goals: goals.json, which maps keys (situations or objects) to names and their scores, and a model's reply."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from ellm_utils.cli import fail
from ellm_utils.state import cache_method

Scores = dict[str, dict[str, float]]


def normalize_text(text: str) -> str:
    return " ".join(text.lower().split())


@functools.lru_cache(2**16)
def split_sentences(text: str) -> frozenset[str]:
    return frozenset(sentence.strip() for sentence in re.split(r"(?<=\.)(?!\d)", text) if sentence.strip(" ."))


def normalize_situation(text: str, facts: Sequence[str]) -> str:
    """The sentences of `text` in the spelling and order of `facts`."""
    indices = {normalize_text(fact.rstrip(".")): index for index, fact in enumerate(facts)}
    sentences = {normalize_text(sentence.rstrip(".")): sentence for sentence in split_sentences(text)}
    for key, sentence in sentences.items():
        if key not in indices:
            raise ValueError(f"no caption says {sentence!r}")
    return " ".join(facts[index] for index in sorted(indices[key] for key in sentences))


def read_scores(path: str, facts: Sequence[str] | None = None) -> Scores:
    """With `facts`, each key must consist of those sentences. Entries are read as pairs, so no duplicate is lost."""
    scores: Scores = {}
    try:
        entries = json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=tuple)
        if type(entries) is not tuple or any(type(goals) is not tuple for _, goals in entries):
            example = {"You see tree.": {"chop tree": 0.9}} if facts else {"mug": {"kitchen counter": 0.9}}
            raise ValueError(f"expected {json.dumps(example)}")
        for key, goals in entries:
            row = scores.setdefault(normalize_situation(key, facts) if facts else normalize_text(key), {})
            for goal, score in goals:
                if type(score) not in (int, float) or not 0 <= score <= 1:
                    raise ValueError(f"the score of {goal!r} must be a number from 0 to 1, not {score!r}")
                if row.setdefault(normalize_text(goal), float(score)) != score:
                    raise ValueError(f"{goal!r} has two scores under {key!r}")
    except (OSError, ValueError, RecursionError) as error:
        fail(f"cannot read --goals-file {path}", error)
    return scores


class GoalTable(dict):
    """Scores by situation, which is one or more sentences of a caption, as in Crafter's goals.json."""

    def list_missing(self, captions: Sequence[tuple[str, ...]]) -> list[str]:
        """The captions that have no entry of their own, each as one text."""
        return [text for text in map(" ".join, captions) if text not in self]

    @cache_method
    def list_compound_situations(self, entry_count: int) -> list[str]:
        """Those that are not exactly one sentence. `entry_count` renews the cached list when the table has grown."""
        return [situation for situation in self if len(split_sentences(situation)) != 1]

    @cache_method
    def look_up(self, caption: tuple[str, ...], min_score: float) -> dict[str, float]:
        """The goals of every situation that holds, or those of the entry for the whole caption if there is one."""
        if (text := " ".join(caption)) in self:
            return self.merge_entries((text,), min_score)
        sentences = set(caption)
        compounds = [key for key in self.list_compound_situations(len(self)) if split_sentences(key) <= sentences]
        return self.merge_entries((*filter(self.__contains__, caption), *compounds), min_score)

    @cache_method
    def list_ranks(self, situation: str, min_score: float) -> list[tuple[str, int, float]]:
        """An entry as (goal, sentence count, score). A low score matters only where it can override another."""
        size = len(split_sentences(situation))
        return [(goal, size, score) for goal, score in self[situation].items() if score >= min_score or size > 1]

    @cache_method
    def merge_entries(self, situations: tuple[str, ...], min_score: float) -> dict[str, float]:
        """The goals that reach `min_score`. The situation with the most sentences decides, then the highest score."""
        ranks = sorted(rank for situation in situations for rank in self.list_ranks(situation, min_score))
        scores = {goal: score for goal, _, score in ranks}  # each goal keeps its last rank, which is its best
        return {goal: score for goal, score in scores.items() if score >= min_score}


def parse_list(reply: str) -> list[str]:
    """The items of a model's list, without its markers, emphasis, reasons and the prose around it."""
    text = re.sub(r"```\w*|\*\*|__|[`\"[\]{}]|\b[Gg]oals\"?:", "", reply)
    marked_lines = re.findall(r"^\s*(?:[-*•+]|\d+[.)])(.*)", text, re.MULTILINE)
    lines = marked_lines or [line for line in text.splitlines() if not line.rstrip().endswith(":")]
    items = [item for line in lines for item in re.split("[,;]", re.split(r":|\(| - |–|—", line)[0])]
    return list(filter(None, (normalize_text(item).strip("*_. ") for item in items)))
