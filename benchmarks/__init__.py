"""Times the runner against PyTorch, side by side. Run it with `python -m benchmarks`."""
