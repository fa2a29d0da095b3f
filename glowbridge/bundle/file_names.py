"""The names of those files of a bundle that are not simply its name and a suffix."""

# Make's built-in rules would rebuild NAME.o from a newer NAME.cpp, but they try NAME.C first. That
# is a symbolic link to NAME.o, so it is never the newer of the two.
MAKE_GUARD = ".C"


def weights_copy(name: str, compile_id: str) -> str:
    """The copy of NAME.weights.bin that programs link. No stale file can have its name."""
    return f"{name}.weights.{compile_id}.bin"


def reference_file(name: str) -> str:
    """The file in which the bundle called `name` keeps its model as it was given."""
    return f"{name}.reference.onnx"


def quantized_file(name: str) -> str:
    """The file in which it keeps what `--quantize` made of that model."""
    return f"{name}.quantized.onnx"


def tokenizer_file(name: str) -> str:
    """Where the bundle called `name` keeps the tokenizer that its tables were made from."""
    return f"{name}.tokenizer.json"


def encoder_file(name: str) -> str:
    """Where the translator called `name` keeps its encoder's manifest."""
    return f"{name}.encoder.json"
