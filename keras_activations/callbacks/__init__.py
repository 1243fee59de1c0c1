"""What users pass to `fit`, `evaluate` and `predict`."""
