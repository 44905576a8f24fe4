"""The jobs as Python calls. They print no tables, exit no process, and change no global state."""
