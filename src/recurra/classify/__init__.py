"""One label or number for each whole sequence."""

from recurra.classify.estimators import SequenceClassifier, SequenceRegressor

__all__ = ["SequenceClassifier", "SequenceRegressor"]
