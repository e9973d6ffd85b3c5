"""The answer cache, and the sentence encoder behind it."""

import contextlib
import functools
import hashlib
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from ellm_utils.cli import fail


def list_model_files(model: str) -> list[tuple[str, int, int]]:
    """The version of a model in a local directory; empty for any other model."""
    return sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in Path(model).glob("*"))


class AnswerCache:
    """Answers as JSON in SQLite, which keeps them whole through parallel runs and kills."""

    def __init__(self, directory: str | None) -> None:
        """Without a `directory`, answers are kept in memory."""
        self.directory = directory
        self.lock: Any = contextlib.nullcontext()
        self.path: Any = ":memory:"
        if directory:
            self.path = Path(directory).expanduser().absolute() / "answers.sqlite"
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.lock = filelock.FileLock(self.path.with_name("model.lock"))
        self.connections: dict[tuple[int, int], sqlite3.Connection] = {}
        self.database.commit()  # an unusable file is reported now, before any long work

    def __reduce__(self) -> tuple:
        """A copy, as in another process, opens the same file."""
        return AnswerCache, (self.directory and str(self.path.parent),)

    @property
    def database(self) -> sqlite3.Connection:
        """Each process and thread has a connection of its own, as SQLite requires."""
        owner = os.getpid(), threading.get_ident()
        if owner not in self.connections:
            connection = sqlite3.connect(self.path, timeout=600, isolation_level=None)
            connection.execute("CREATE TABLE IF NOT EXISTS answers (question TEXT PRIMARY KEY, answer TEXT)")
            self.connections[owner] = connection
        return self.connections[owner]

    @staticmethod
    def compute_key(question: Any) -> str:
        return hashlib.sha256(json.dumps(question).encode()).hexdigest()

    def get(self, question: Any) -> Any:
        """The stored answer, or None."""
        query = "SELECT answer FROM answers WHERE question = ?"
        row = self.database.execute(query, [self.compute_key(question)]).fetchone()
        return json.loads(row[0]) if row else None

    def delete(self, question: Any) -> None:
        self.database.execute("DELETE FROM answers WHERE question = ?", [self.compute_key(question)])

    def put(self, question: Any, answer: Any) -> Any:
        """Store the answer unless a parallel run stored one first, and return the stored one."""
        row = [self.compute_key(question), json.dumps(answer)]
        self.database.execute("INSERT OR IGNORE INTO answers VALUES (?, ?)", row)
        return self.get(question)


@functools.lru_cache(1)
def load_sentence_model(name: str) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    try:
        with torch.random.fork_rng([]):  # so that a run does not depend on whether the cache was warm
            return SentenceTransformer(name, device="cpu")
    except Exception as error:  # each file format has error classes of its own
        fail(f"cannot load --encoder {name}", error)


@functools.lru_cache(2**16)
def encode_text(model_name: str, text: str) -> np.ndarray:
    return load_sentence_model(model_name).encode(text, normalize_embeddings=True)


class SentenceEncoder:
    """A frozen sentence encoder, which is loaded only when an embedding is missing from the cache."""

    def __init__(self, name: str, cache_dir: str | None) -> None:
        self.name = name
        self.cache = AnswerCache(cache_dir)
        self.embeddings: dict[str, np.ndarray] = {}

    @property
    def model(self) -> Any:
        return load_sentence_model(self.name)

    @property
    def size(self) -> int:
        return len(encode_text(self.name, ""))

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Unit vectors, shape (len(texts), embedding size)."""
        question = [self.name, list_model_files(self.name), texts]
        embeddings = self.cache.get(question)
        if embeddings is None:
            embeddings = self.cache.put(question, self.model.encode(list(texts), normalize_embeddings=True).tolist())
        matrix = np.array(embeddings, np.float32)
        self.embeddings.update(zip(texts, matrix, strict=True))
        return matrix

    def embed_text(self, text: str) -> np.ndarray:
        return self.embeddings[text] if text in self.embeddings else self.embed([text])[0]

    def embed_joined(self, groups: Iterable[Iterable[str]], separator: str) -> np.ndarray:
        """The unit vector of each group, joined into one text. A run meets too many such texts to store them.

        Each is encoded alone, as the padding of a batch would make its last bits depend on the other texts.
        """
        return np.array([encode_text(self.name, separator.join(group)) for group in groups])

    def compute_cosine(self, first: str, second: str) -> float:
        """Rounded, so that equal texts have exactly 1."""
        return round(float(self.embed_text(first) @ self.embed_text(second)), 5)
