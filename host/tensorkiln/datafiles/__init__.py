"""Input data as people have it: NumPy's files, raw bytes, tables, images, and folders of these."""

from tensorkiln.datafiles.conversion import Conversion
from tensorkiln.datafiles.inputs import Inputs
from tensorkiln.datafiles.tables import read_labels

__all__ = ["Conversion", "Inputs", "read_labels"]
