"""PyTorch: values are at hand, or come back from `torch.compile` in a journal."""
