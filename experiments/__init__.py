"""The experiments of the xLSTM paper, at a size that suits a CPU. See docs/experiments.md."""
