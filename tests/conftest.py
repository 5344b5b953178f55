import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# `scripts/sweep` raises the count, and varies the seed.
_SWEEP = int(os.environ.get("KILN_SWEEP", "0"))
settings.register_profile(
    "kiln",
    max_examples=_SWEEP or 8,
    derandomize=not _SWEEP,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("kiln")
pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    """One fresh cache for the run, shared by its workers."""
    if not hasattr(config, "workerinput"):
        cache = os.environ["TENSORKILN_CACHE"] = tempfile.mkdtemp(prefix="kiln-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
