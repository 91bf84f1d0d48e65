"""The errors that convplan raises. They live in the lowest package so that every package can raise them."""


class ConvPlanError(Exception):
    """The base of every convplan error."""


class DescriptorError(ConvPlanError, ValueError):
    """A descriptor, layout, plan or option that makes no sense."""


class BindError(ConvPlanError, ValueError):
    """Memory that does not fit its role, or a layer that is not ready to execute."""


class UnsupportedError(ConvPlanError):
    """A valid request that this machine or this build cannot serve."""


class BeyondPrecision(Exception):
    """Marks the refusal of sizes at which floats would round positions. The operation itself stays the same there."""


_LONGEST_SHOWN = 200  # characters


def shown(value: object) -> str:
    """`repr(value)` for a message: never long, whatever a caller has passed."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # an integer of thousands of digits, or nesting without end
        return f"<a huge {type(value).__name__}>"
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
