"""Edited copies of a model's file, through which to look at its inner tensors.

A copy is an ordinary model, so neither the compiler nor a reference runtime needs a mode for this.
"""

from tensorkiln.edits.editor import Editor, Probe
from tensorkiln.model_file import ModelFile

__all__ = ["Editor", "Probe", "editor_for"]


def editor_for(file: ModelFile) -> Editor:
    if file.format == "onnx":
        from tensorkiln.edits.onnx_editor import OnnxEditor

        return OnnxEditor(file)
    from tensorkiln.edits.tflite_editor import TfliteEditor

    return TfliteEditor(file)
