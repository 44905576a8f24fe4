"""Training: the data loader, the step, the loop and the run directory."""
