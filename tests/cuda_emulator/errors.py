class EmulationError(Exception):
    """The kernel does what a GPU or its driver would refuse, or what is not modelled."""


def require(condition, message):
    if not condition:
        raise EmulationError(message)
