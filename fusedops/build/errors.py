MOVE_THE_CACHE = "Set FUSEDOPS_CACHE_DIR to a folder of your own, on a disk that is writable and has room."


class BuildError(RuntimeError):
    """A plugin could not be built. The text is the compiler's own, or says what to do about a missing tool.

    A function that can end without a `return` is an error too, unless it ends in a `switch`, which gcc cannot judge.
    `-Wno-return-type` turns that check off. `fusedops.build.extension` makes it on C++ sources, but not on `.cu` files.
    """
