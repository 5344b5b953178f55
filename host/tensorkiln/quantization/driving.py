"""Guards calls into the third-party quantizers, which print a lot and raise any exception."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from tensorkiln.errors import KilnError, ModelError, summary
from tensorkiln.model_file import ModelFile

_CLEARER_MESSAGES = {
    "scale issue": "one of its inner tensors holds NaN or infinity on these samples"
}


@contextlib.contextmanager
def driving(model: ModelFile) -> Iterator[None]:
    """Silences the quantizer, and turns its exceptions into ModelError."""
    tool = "ONNX Runtime's quantizer" if model.format == "onnx" else "ai-edge-quantizer"
    try:
        with _silence():
            yield
    except KilnError:
        raise
    except Exception as error:
        reason = _CLEARER_MESSAGES.get(summary(error), summary(error))
        raise ModelError(f"{tool} cannot handle {model.path}: {reason}") from error


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    sys.stderr.flush()
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        saved = os.dup(2)  # LiteRT's C++ writes there
        stack.callback(os.close, saved)
        stack.callback(os.dup2, saved, 2)
        os.dup2(stack.enter_context(Path(os.devnull).open("wb")).fileno(), 2)
        yield
