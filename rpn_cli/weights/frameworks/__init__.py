"""Other frameworks' checkpoints of the classic RPN: one module per framework, and their shared code."""
