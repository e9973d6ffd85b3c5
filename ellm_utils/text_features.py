"""Sentence embeddings, reduced to a size that a small network and its replay buffer can take."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ellm_utils.cache import SentenceEncoder
from ellm_utils.state import Stateful, cache_method

TEXT_SIZE = 48


class TextProjection(Stateful):
    """PCA with half whitening, fitted to `vocabulary`, so similar texts stay similar. Other texts work too."""

    def __init__(self, encoder: SentenceEncoder, vocabulary: Iterable[str]) -> None:
        self.encoder = encoder
        self._embeddings = embeddings = encoder.embed([*vocabulary])  # (texts, embedding size)
        variances, directions = np.linalg.eigh(embeddings.T @ embeddings)  # in ascending order
        self.projection = (directions / variances.clip(0.01) ** 0.25)[:, -TEXT_SIZE:]
        self.projection /= np.linalg.norm(embeddings @ self.projection, axis=1).mean()
        self._rows: dict[str, int] = {}  # the row of `_features` for each sentence that was encoded so far
        self._features = np.zeros((0, TEXT_SIZE), np.float32)

    @cache_method
    def encode_vocabulary(self) -> np.ndarray:
        return self._embeddings @ self.projection

    def encode_weighted(self, weights: Any) -> np.ndarray:
        """The sum over the vocabulary, weighted by the last axis of `weights`."""
        return np.array(weights, np.float32) @ self.encode_vocabulary()

    def compute_cosines(self, texts: Sequence[str]) -> np.ndarray:
        """Shape (texts, vocabulary)."""
        embeddings = np.reshape([*map(self.encoder.embed_text, texts)], (-1, len(self.projection)))
        return (embeddings @ self._embeddings.T).round(5)

    def encode_sums(self, captions: Sequence[Sequence[str]]) -> np.ndarray:
        """The summed features of each caption's sentences. Shape (captions, TEXT_SIZE)."""
        sentences = [*itertools.chain.from_iterable(captions)]
        for sentence in set(sentences).difference(self._rows):
            self._rows[sentence] = len(self._features)
            self._features = np.vstack([self._features, self.encoder.embed_text(sentence) @ self.projection])

        rows = np.fromiter(map(self._rows.__getitem__, sentences), np.int32, len(sentences))
        offsets = np.cumsum([0, *map(len, captions)], dtype=np.int32)
        shape = len(captions), len(self._features)
        return csr_array((np.ones(len(rows), np.float32), rows, offsets), shape) @ self._features
