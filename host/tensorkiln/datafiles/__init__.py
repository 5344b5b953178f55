"""Input data as people have it: NumPy's files, raw bytes, tables, images, and folders of these."""

from tensorkiln.datafiles.inputs import Conversion, InputFiles
from tensorkiln.datafiles.tables import read_labels

__all__ = ["Conversion", "InputFiles", "read_labels"]
