"""Makes edited copies of ONNX and TFLite files: to fix an input, or to expose inner tensors.

A copy is an ordinary model, so the compiler and the reference runtimes need no special mode.
"""

from tensorkiln.model_editing.editor import Editor, Probe
from tensorkiln.model_file import ModelFile

__all__ = ["Editor", "Probe", "editor_for"]


def editor_for(file: ModelFile) -> Editor:
    if file.format == "onnx":
        from tensorkiln.model_editing.onnx_editor import OnnxEditor

        return OnnxEditor(file)
    from tensorkiln.model_editing.tflite_editor import TfliteEditor

    return TfliteEditor(file)
