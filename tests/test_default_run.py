import re

import pytest

from tests.support.cli import column, train


@pytest.mark.long
def test_the_default_run_learns_the_composite():
    outcome = train("run")
    run = outcome.folder
    assert "It helped" in outcome.text and not re.search("Warning.*(ignores|rose|worse)", outcome.text)
    loss, psnr, gain = (column(run, f"val/{name}") for name in ("loss", "psnr", "control_gain_seg"))
    assert loss[-1] < 0.8 * loss[0]
    assert psnr[-1] > psnr[0] + 4
    assert gain[-1] > gain[0]
