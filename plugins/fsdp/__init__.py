"""Training with parameters, gradients and optimizer states divided among the ranks."""
