"""Classify sequences, or predict numbers from them, in the manner of scikit-learn."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from recurra import storage
from recurra.classify import inputs
from recurra.classify.ensemble import BATCH, Ensemble, Plan
from recurra.errors import InputError
from recurra.nn.description import WithoutWeights, check_arguments, check_weights
from recurra.ops.checks import check_sizes
from recurra.training import Settings

EPOCHS, FEWEST_STEPS, MOST_STEPS = 40, 300, 3000


class NotFitted(InputError, AttributeError):
    """An estimator was used before `fit`. Like scikit-learn's, it is both a ValueError and an AttributeError."""


@dataclass(kw_only=True, eq=False)
class SequenceEstimator:
    """What the classifier and the regressor share.

    Attributes:
        hidden_size: The width of each direction of a network's sLSTM.
        networks: How many networks are averaged. Each leaves out one fold of the training set, so at least 2.
        filters: How many random filters the ridge regression reads, or 0 for the networks alone.
        steps: Training steps for each network; by default 40 passes over the data, within 300 to 3,000 steps.
        learning_rate: The networks' peak learning rate.
        random_state: The seed. With None, one is drawn from PyTorch's generator.
        device: Where the networks train: "auto" takes a GPU if there is one. Predictions are made on the CPU.
        verbose: Whether to show progress bars.
    """

    _KIND: ClassVar[str]

    hidden_size: int = 48
    networks: int = 4
    filters: int = 768
    steps: int | None = None
    learning_rate: float = 0.005
    random_state: int | None = 0
    device: str = "auto"
    verbose: bool = False

    if TYPE_CHECKING:  # Set by `fit`, and no argument.
        held_out_score_: float

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **params: Any) -> Self:
        if unknown := params.keys() - self.get_params().keys():
            raise InputError(f"unknown parameters {sorted(unknown)}; there are {', '.join(self.get_params())}")
        vars(self).update(params)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.base import BaseEstimator  # Only scikit-learn calls this, so it need not be a dependency.

        tags = BaseEstimator().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags

    def save(self, folder: storage.PathLike) -> None:
        ensemble = self._fitted()
        config = {
            "arguments": self.get_params(),
            "plan": asdict(ensemble.plan),
            "targets": self._describe_targets(),
            "channel_names": self.channel_names_,
            "held_out_score": self.held_out_score_,
        }
        storage.write(folder, self._KIND, config, ensemble.state_dict())

    @classmethod
    def load(cls, folder: storage.PathLike) -> Self:
        return cls.from_saved(storage.read(folder, cls._KIND))

    @classmethod
    def from_saved(cls, saved: storage.Saved) -> Self:
        try:
            self = cls(**saved.config["arguments"])
            self.ensemble_ = _rebuild(Plan(**saved.config["plan"]), saved.tensors)
            self.channel_names_, self.held_out_score_ = saved.config["channel_names"], saved.config["held_out_score"]
            self._restore_targets(**saved.config["targets"])
        except (ArithmeticError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the saved {saved.kind} is damaged: {error!r}") from error
        return self

    def _describe_targets(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore_targets(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def _read_training_set(self, X: Any) -> tuple[list[np.ndarray], list[str] | None]:
        X = list(X) if isinstance(X, Iterator) else X  # It is read more than once.
        sequences = inputs.read_sequences(X)
        if len(sequences) < 2:
            raise InputError(f"fit needs at least 2 sequences, got {len(sequences)}")
        inputs.refuse_token_ids(X)
        if sequences[0].shape[1] > 1 and all(len(sequence) == 1 for sequence in sequences):
            warnings.warn("every sequence has one step: is X laid out as (channels, steps)? Transpose it", stacklevel=3)
        return sequences, inputs.channel_names(X)

    def _train(
        self,
        sequences: list[np.ndarray],
        names: list[str] | None,
        targets: Tensor,
        outputs: int,
        balanced: bool = False,
    ) -> Tensor:
        """Fit a new ensemble, and return its held-out outputs. A failure leaves the estimator as it was."""
        usual = min(max(math.ceil(EPOCHS * len(sequences) / BATCH), FEWEST_STEPS), MOST_STEPS)
        steps = usual if self.steps is None else self.steps
        seed = int(torch.randint(2**31, ())) if self.random_state is None else self.random_state
        check_sizes(hidden_size=self.hidden_size, steps=steps)
        check_sizes(2, networks=self.networks)
        check_sizes(0, filters=self.filters, random_state=seed)
        settings = Settings(steps=steps, learning_rate=self.learning_rate, device=self.device, precision="float32")
        span, networks = int(np.median([len(x) for x in sequences])), min(self.networks, len(sequences))
        plan = Plan(sequences[0].shape[1], outputs, span, self.hidden_size, networks, self.filters)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed))
            ensemble = Ensemble(plan)
            held_out = ensemble.fit(sequences, targets, balanced, settings, self.verbose)
        self.ensemble_, self.channel_names_ = ensemble.eval(), names
        return held_out

    def _fitted(self) -> Ensemble:
        if not hasattr(self, "ensemble_"):
            raise NotFitted(f"this {type(self).__name__} has not been fitted: call fit(X, y) first")
        return self.ensemble_

    def _outputs(self, X: Any) -> Tensor:
        ensemble = self._fitted()
        inputs.channel_names(X, self.channel_names_)
        return ensemble(inputs.read_sequences(X, ensemble.plan.channels)).double()


@dataclass(kw_only=True, eq=False)
class SequenceClassifier(SequenceEstimator):
    """Gives each sequence a label. X is a list of (steps, channels) arrays, of any lengths, in which NaN is a gap.

    After `fit`, `classes_` holds the labels, and `held_out_recall_` the share of each that was found among training
    sequences that were held out. `held_out_score_` is their mean, the balanced accuracy. `SequenceEstimator` describes
    the other arguments.

    Attributes:
        class_weight: "balanced" makes a rare class count as much in all as a common one, and gives probabilities as if
            the classes were equally common. With None every sequence counts the same.
    """

    _KIND = "SequenceClassifier"

    class_weight: Literal["balanced"] | None = "balanced"

    def fit(self, X: Any, y: Any) -> Self:
        if self.class_weight not in ("balanced", None):
            raise InputError(f'class_weight must be "balanced" or None, got {self.class_weight!r}')
        sequences, names = self._read_training_set(X)
        classes, indices = inputs.encode_labels(inputs.read_labels(y, len(sequences)))
        held_out = self._train(sequences, names, torch.from_numpy(indices), len(classes), bool(self.class_weight))
        recall = np.bincount(indices, held_out.numpy().argmax(1) == indices) / np.bincount(indices)
        self.classes_, self.held_out_score_ = classes, float(recall.mean())
        self.held_out_recall_: np.ndarray | None = recall
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, (sequences, classes)."""
        return self._outputs(X).softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def score(self, X: Any, y: Any) -> float:
        """The share of labels that are predicted right."""
        predicted = self.predict(X)
        labels = inputs.read_labels(y, len(predicted))
        return float(np.mean(predicted.astype(object) == labels.astype(object)))

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags

        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags

    def _describe_targets(self) -> dict[str, Any]:
        labels = (self.classes_.astype(str) if self.classes_.dtype.kind in "SM" else self.classes_).tolist()
        if odd := [label for label in labels if type(label) not in (str, int, float, bool, np.str_)]:
            raise InputError(f"only text, numbers and NumPy dates can be saved as labels, not {odd[0]!r}; use pickle")
        return {"labels": labels, "dtype": self.classes_.dtype.str, "recall": self.held_out_recall_}

    def _restore_targets(self, labels: list[Any], dtype: str, recall: list[float] | None = None) -> None:
        self.classes_ = np.array(labels, dtype).reshape(self.ensemble_.plan.outputs)
        self.held_out_recall_ = None if recall is None else np.array(recall, float)
        if recall is None:  # It was fitted by a release that did not weigh the classes.
            self.class_weight = None


class SequenceRegressor(SequenceEstimator):
    """Gives each sequence a number, or a row of numbers. X is as for `SequenceClassifier`.

    After `fit`, `held_out_score_` holds the R² on training sequences that were held out. `SequenceEstimator` describes
    the arguments.
    """

    _KIND = "SequenceRegressor"

    def fit(self, X: Any, y: Any) -> Self:
        sequences, names = self._read_training_set(X)
        values = inputs.read_values(y, len(sequences))
        mean, deviation = values.mean(0), values.std(0)
        scaled = ((values - mean) / np.where(deviation > 0, deviation, 1)).reshape(len(values), -1)
        held_out = self._train(sequences, names, torch.from_numpy(scaled).float(), scaled.shape[1])
        self._restore_targets(mean, deviation)
        self.held_out_score_ = _r_squared(values, self._unscale(held_out))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """(sequences,) or (sequences, outputs), as y was in `fit`."""
        return self._unscale(self._outputs(X))

    def score(self, X: Any, y: Any) -> float:
        """R², averaged over the outputs."""
        predicted = self.predict(X)
        values = inputs.read_values(y, len(predicted))
        if values.size != predicted.size:
            raise InputError(f"y must have shape {predicted.shape}, got {values.shape}")
        return _r_squared(values.reshape(predicted.shape), predicted)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import RegressorTags

        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.regressor_tags, tags.target_tags.multi_output = "regressor", RegressorTags(), True
        return tags

    def _unscale(self, outputs: Tensor) -> np.ndarray:
        return outputs.numpy().reshape(-1, *self.mean_.shape) * self.deviation_ + self.mean_

    def _describe_targets(self) -> dict[str, Any]:
        return {"mean": self.mean_.tolist(), "deviation": self.deviation_.tolist()}

    def _restore_targets(self, mean: Any, deviation: Any) -> None:
        self.mean_, self.deviation_ = np.array(mean), np.array(deviation)


ESTIMATORS: dict[str, type[SequenceEstimator]] = {kind._KIND: kind for kind in (SequenceClassifier, SequenceRegressor)}


def _rebuild(plan: Plan, tensors: dict[str, Tensor]) -> Ensemble:
    """An ensemble around `tensors`. It takes no memory of its own, whatever the plan says."""
    check_sizes(0, **asdict(plan))
    check_sizes(span=plan.span, networks=plan.networks)
    check_arguments(asdict(plan) | {"span": plan.stride}, tensors)  # The span shows in the weights only as the stride.
    with WithoutWeights():
        ensemble = Ensemble(plan)
    check_weights(tensors, ensemble, "the weights do not match the config")
    dtypes = {name: tensor.dtype for name, tensor in ensemble.state_dict().items()}
    ensemble.load_state_dict({name: tensor.to(dtypes[name]) for name, tensor in tensors.items()}, assign=True)
    return ensemble.eval()


def _r_squared(values: np.ndarray, predicted: np.ndarray) -> float:
    error, variance = np.square(values - predicted).mean(0), values.var(0)
    return float(np.where(variance > 0, 1 - error / np.where(variance > 0, variance, 1), error == 0).mean())
