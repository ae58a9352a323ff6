"""Score the sequence estimators' defaults on UCR/UEA sets: `python -m benchmarks.classification FOLDER`.

FOLDER holds NAME_TRAIN.ts and NAME_TEST.ts, at any depth. Each row gives means over the seeds, and CPU time.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from examples.classification import estimator_for, read_ts


def nearest_neighbour(training, test):
    """The usual baseline, on sequences stretched to one length."""
    points = np.linspace(0, 1, max(map(len, training[0])))

    def flat(sequences):
        return [np.ravel([np.interp(points, np.linspace(0, 1, len(x)), channel) for channel in x.T]) for x in sequences]

    model = KNeighborsRegressor() if training[1].dtype == float else KNeighborsClassifier(1)
    return model.fit(flat(training[0]), training[1]).score(flat(test[0]), test[1])


def measure(training, test, seed):
    """The score, that of its networks without the ridge regression, and the seconds to fit and predict."""
    start = time.process_time()
    model = estimator_for(training[1], random_state=seed).fit(*training)
    score, seconds = model.score(*test), time.process_time() - start
    model.ensemble_.ridge = None
    model.ensemble_.blend[0] = 1
    return score, model.score(*test), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Set | Score | Worst seed | Networks alone | Nearest neighbour | Seconds |\n|---|---|---|---|---|---|")
    for path in sorted(arguments.folder.rglob("*_TRAIN.ts")):
        name = path.name.removesuffix("_TRAIN.ts")
        training, test = read_ts(path), read_ts(path.with_name(f"{name}_TEST.ts"))
        runs = np.array([measure(training, test, seed) for seed in range(arguments.seeds)])
        score, alone, seconds = runs.mean(0)
        scores = (score, runs[:, 0].min(), alone, nearest_neighbour(training, test))
        print(f"| {name} |", *(f"{value:.3f} |" for value in scores), f"{seconds:.1f} |", flush=True)
