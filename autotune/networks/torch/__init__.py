"""The PyTorch front end: `torch.compile(model, backend="autotune")`."""
