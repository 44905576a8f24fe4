"""Datasets: `scan` classifies files, `resolve` selects labels, images and splits, and `readers` parses labels."""
