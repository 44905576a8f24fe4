"""Tables, plots and visualizations."""
