"""Ready-made models."""

from portanet.models.classifier import ImageClassifier

__all__ = ["ImageClassifier"]
