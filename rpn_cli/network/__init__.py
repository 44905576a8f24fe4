"""The layers and the box arithmetic that methods are built from, in reference torch."""
