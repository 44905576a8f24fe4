"""From images to views, to batches, to merged proposals."""
