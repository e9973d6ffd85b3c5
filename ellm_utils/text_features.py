"""Sentence embeddings, reduced to a size that a small network and its replay buffer can take."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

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

    @cache_method
    def encode_text(self, text: str) -> np.ndarray:
        return self.encoder.embed_text(text) @ self.projection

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

    @cache_method
    def encode_sum(self, texts: tuple[str, ...]) -> np.ndarray:
        """Captions share their first sentences, so the sum of those is usually cached."""
        return self.encode_sum(texts[:-1]) + self.encode_text(texts[-1]) if texts else np.zeros(TEXT_SIZE, np.float32)
