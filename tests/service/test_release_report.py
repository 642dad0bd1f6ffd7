"""What the release commands say of a version that is still being built."""

import pytest

from service.cli.release_report import print_serving


@pytest.mark.parametrize(
    ("pinned", "staged", "takes_over"), [(None, False, True), (1, False, False), (None, True, False)]
)
def test_a_build_that_will_take_over_is_named(capsys, pinned, staged, takes_over):
    versions = [{"version": 1, "state": "ready"}, {"version": 2, "state": "building", "staged": staged}]
    model = {"name": "m", "serving": 1, "pinned": pinned, "unloaded": False, "read_only": False}
    print_serving(model | {"versions": versions})
    assert ("Version 2 is being built, and will take over" in capsys.readouterr().out) == takes_over
