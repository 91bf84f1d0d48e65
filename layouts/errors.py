"""The errors that convplan raises. They live in the lowest package so that every package can raise them."""


class ConvPlanError(Exception):
    """The base of every convplan error."""


class DescriptorError(ConvPlanError, ValueError):
    """A descriptor, layout, plan or option that makes no sense."""


class BindError(ConvPlanError, ValueError):
    """Memory that does not fit its role, or a layer that is not ready to execute."""


class UnsupportedError(ConvPlanError):
    """A valid request that this machine or this build cannot serve."""


def shown(value: object) -> str:
    """`repr(value)` for a message: never long, whatever a caller has passed."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # an integer of thousands of digits, or nesting without end
        return f"<a huge {type(value).__name__}>"
    return text if len(text) <= 200 else f"{text[:200]}..."
