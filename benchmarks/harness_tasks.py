"""PIQA and BLiMP through lm-evaluation-harness, from local files: `python benchmarks/harness_tasks.py MODEL DATA`.

The harness's own task definitions run unchanged, except that their rows come from DATA and not from the hub:
`piqa/valid.jsonl` and `piqa/valid-labels.lst` from github.com/ybisk/ybisk.github.io, and `blimp*.jsonl.gz`, which
holds lines of the files in github.com/alexwarstadt/blimp.
"""

import argparse
import gzip
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean

import datasets
import lm_eval.tasks
import yaml

from recurra.io.harness import HarnessModel


def local_task(definition, name, rows):
    task = yaml.safe_load((Path(lm_eval.tasks.__file__).parent / definition).read_text(encoding="utf-8"))
    split = {task["validation_split"]: datasets.Dataset.from_list(rows)}
    return task | {"task": name, "training_split": None, "custom_dataset": lambda **_: split}


def piqa(data):
    lines = (data / "piqa" / "valid.jsonl").read_text(encoding="utf-8").splitlines()
    labels = (data / "piqa" / "valid-labels.lst").read_text(encoding="utf-8").split()
    rows = [json.loads(line) | {"label": int(label)} for line, label in zip(lines, labels, strict=True)]
    return local_task("piqa/piqa.yaml", "piqa", rows)


def blimp(data):
    paradigms = defaultdict(list)
    for path in sorted(data.glob("blimp*.jsonl.gz")):
        for row in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
            paradigms[row["UID"]].append({key: row[key] for key in ("sentence_good", "sentence_bad")})
    return [local_task("blimp/_template_yaml", f"blimp_{name}", rows) for name, rows in paradigms.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    report = lm_eval.simple_evaluate(
        HarnessModel(arguments.model),
        tasks=[piqa(arguments.data), *blimp(arguments.data)],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        log_samples=False,
    )
    results, counts = report["results"], {name: count["effective"] for name, count in report["n-samples"].items()}
    scores, items = results.pop("piqa"), counts.pop("piqa")
    print(
        f"PIQA, {items} items: acc {scores['acc,none']:.3f} ± {scores['acc_stderr,none']:.3f}, "
        f"acc_norm {scores['acc_norm,none']:.3f}"
    )
    accuracy = mean(scores["acc,none"] for scores in results.values())
    error = sum(scores["acc_stderr,none"] ** 2 for scores in results.values()) ** 0.5 / len(results)
    print(f"BLiMP, {sum(counts.values())} pairs in {len(results)} paradigms: acc {accuracy:.3f} ± {error:.3f}")


if __name__ == "__main__":
    main()
