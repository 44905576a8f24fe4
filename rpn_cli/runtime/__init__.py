"""Devices, precision and memory; distributed processes; threads."""
