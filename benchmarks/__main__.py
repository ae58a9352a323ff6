"""Run the CPU benchmarks. A full run rewrites the published results, table and chart; a part only prints."""

import argparse
import json
import re
import warnings
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import classic, features, language, recurrences, report, resources, small_calls, stepping
from benchmarks.measure import matmul_rate
from recurra.kernels.cpu.simd.host import CPU

ROOT = Path(__file__).parents[1]
RESULTS, PAGE, CHART = ROOT / "benchmarks/results.json", ROOT / "docs/performance.md", ROOT / "docs/speed.svg"
PARTS = {
    part.__name__: part
    for part in (
        *(recurrences.slstm, recurrences.mlstm, classic.classic, language.language),
        *(stepping.tokens, stepping.cells, stepping.bandwidth, features.padding, features.own_cell),
        *(features.norms, features.noise),
        *(small_calls.one_step, small_calls.short_sequences, small_calls.sentences, small_calls.small_networks),
        *(resources.memory, resources.start_up),
    )
}


def run(names):
    for name in names:
        torch.manual_seed(0)
        for result in PARTS[name]():
            times = f"{result.ours:.3g} {result.unit}, {result.peer} {result.theirs:.3g}"
            print(f"{result.ratio:7.2f}  {result.work}, {result.case}: {times}", flush=True)
            yield result


def publish(results):
    machine = {"cpu": CPU, "threads": torch.get_num_threads(), "matmul_gflops": round(matmul_rate() / 1e6)}
    machine |= {package: version(package) for package in ("torch", "numba", "xlstm", "jax", "onnxruntime")}
    rows = ",\n".join(json.dumps(asdict(result), ensure_ascii=False) for result in results)
    RESULTS.write_text(f'{{"machine": {json.dumps(machine)}, "results": [\n{rows}\n]}}\n', encoding="utf-8")
    page = re.sub(r"\| Work \|.*?(?=\n\n)", report.table(results), PAGE.read_text("utf-8"), count=1, flags=re.DOTALL)
    PAGE.write_text(page, encoding="utf-8")
    report.chart(results, machine, CHART)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    names = parser.parse_args().parts
    if unknown := set(names) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    warnings.simplefilter("ignore")  # The peers' deprecation notices.
    results = list(run(names or PARTS))
    print("\n" + report.table(results))
    if not names:
        publish(results)
