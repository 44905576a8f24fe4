"""The user-facing exception, and helpers that classify and describe library errors."""


class RpnError(Exception):
    """Invalid input or environment. The message names the cause; the CLI shows no traceback.

    A message, here or in a log, names a setting as Python spells it and between backticks: `images`,
    `rescale_boxes=True`, `precision="float32"`. The CLI shows it as the flag that sets it.
    """


# torch raises `OutOfMemoryError` only for GPU allocations. cuDNN and cuBLAS raise `RuntimeError`, and cuDNN reports
# that it has no algorithm when no workspace can be allocated.
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "unable to find an engine",
    "Unable to find a valid cuDNN algorithm",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES)


def describe_root_cause(error: BaseException) -> str:
    """The type and first message paragraph of the innermost `__cause__` of `error`.

    Libraries wrap specific errors, such as a refused connection or an unknown operator, in a generic one.
    """
    while error.__cause__:
        error = error.__cause__
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {' '.join(first_paragraph.split())}".removesuffix(": ")
