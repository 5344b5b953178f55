"""Reads snippets from the docs."""

import re

from tests.support import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
