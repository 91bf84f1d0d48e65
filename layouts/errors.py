"""The errors that convplan raises. They live in the lowest package so that every package can raise them."""


class ConvPlanError(Exception):
    """The base of every convplan error."""


class DescriptorError(ConvPlanError, ValueError):
    """A descriptor, layout, plan or option that makes no sense."""


class BindError(ConvPlanError, ValueError):
    """Memory that does not fit its role, or a layer that is not ready to execute."""


class UnsupportedError(ConvPlanError):
    """A valid request that this machine or this build cannot serve."""
