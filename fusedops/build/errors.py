MOVE_THE_CACHE = "Set FUSEDOPS_CACHE_DIR to a folder of your own, on a disk that is writable and has room."


class BuildError(RuntimeError):
    """A plugin could not be built. The text is the compiler's own, or names the missing tool."""
