"""Embeddings for synthetic sequences."""

from dataclasses import replace

import numpy as np


def attach_embeddings(detections, vectors):
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return replace(detections, embeddings=vectors / np.where(lengths, lengths, 1))


def attach_identity_embeddings(detections, animal_ids, noise=0.3, seed=0):
    """Give each box its animal's random embedding, plus Gaussian noise."""
    rng = np.random.default_rng(seed)
    animals = rng.normal(size=(max(animal_ids) + 1, 32))
    return attach_embeddings(detections, animals[animal_ids] + rng.normal(0, noise, (len(animal_ids), 32)))
