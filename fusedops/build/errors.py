class BuildError(RuntimeError):
    """A plugin could not be built. The text is the compiler's own, or names the missing tool."""
