"""Reading goals.json, which maps keys (situations or objects) to names and their scores."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ellm_utils.cli import fail, require

Scores = dict[str, dict[str, float]]


def normalize_text(text: str) -> str:
    return " ".join(text.lower().split())


def split_sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in re.split(r"(?<=\.)(?!\d)", text) if sentence.strip(" .")]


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


def load_scores(path: str | None, checkpoint: dict[str, Any], facts: Sequence[str] | None = None) -> Scores | None:
    """The scores that need no model: those of the resumed `checkpoint`, or else of the file at `path`."""
    if not checkpoint:
        return read_scores(path, facts) if path else None
    message = f"cannot resume with other goals: {path} differs from the scores that this run started with"
    require(not path or read_scores(path, facts) == checkpoint["scores"], message)
    return checkpoint["scores"]
