"""Turn results into a table and a chart."""

from collections import defaultdict
from statistics import geometric_mean

# The chart's bars: a label, then the work and the peer.
HEADLINES = [
    ("sLSTM train\nvs jitted JAX", "ops.slstm train", "jitted JAX scan"),
    ("mLSTM train\nvs mlstm_kernels", "ops.mlstm train", "mlstm_kernels, best kernel and chunk"),
    ("xLSTM language model train\nvs official", "Language model train step, with sLSTM", "official"),
    ("Generating a token\nvs official in ONNX Runtime", "One token, generate", "official in ONNX Runtime"),
    ("GRU and RNN train, width ≤ 128\nvs torch.nn", "GRU and RNN, width up to 128, train", "torch.nn"),
    ("LSTM train, width ≤ 128\nvs torch.nn", "LSTM, width up to 128, train", "torch.nn"),
    ("Classic layers train, width ≥ 256\nvs torch.nn", "Classic layers, width 256 and over, train", "torch.nn"),
]


def _grouped(results):
    groups = defaultdict(list)
    for result in results:
        groups[result.work, result.peer].append(result)
    return groups


def _ratio(results):
    return geometric_mean(result.ratio for result in results)


def _show(ratio):
    return f"{ratio:.0f}" if ratio >= 20 else f"{ratio:.1f}" if ratio >= 2 else f"{ratio:.2f}"


def table(results):
    """Markdown, with a row for each kind of work and peer. Ratios are theirs over ours, so more is better."""
    lines = ["| Work | Beside | Ratio | Worst case | Untuned shapes |", "|---|---|---|---|---|"]
    for (work, peer), group in _grouped(results).items():
        held_out = [result for result in group if result.held_out]
        worst = _show(min(result.ratio for result in group)) if len(group) > 1 else ""
        untuned = _show(_ratio(held_out)) if held_out else ""
        lines.append(f"| {work} | {peer} | {_show(_ratio(group))} | {worst} | {untuned} |")
    return "\n".join(lines)


def chart(results, machine, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    groups = _grouped(results)
    ratios = {label: _ratio(groups[work, peer]) for label, work, peer in HEADLINES}
    labels = sorted(ratios, key=ratios.get)
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, [ratios[label] for label in labels], color="#2f6f9f")
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel=f"Times as fast as the peer ({machine['cpu']}, {machine['threads']} threads)", xmargin=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "recurra"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
