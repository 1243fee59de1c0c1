"""What `keras_activations.jax` offers. Nothing here imports Keras."""
