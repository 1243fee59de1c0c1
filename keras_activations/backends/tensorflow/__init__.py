"""TensorFlow: values leave a step through variables."""
