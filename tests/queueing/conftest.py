import pytest

from programme import world


@pytest.fixture
def toy(lab):
    """The toy agent's workspace. toy("x", skill=0) freezes an edit that truly helps it."""
    world.furnish(lab.root, pool=1000)

    def frozen(name, tables=None, edit=None, **options):
        lab.freeze(world.draft(lab.root, name, lab.model, options, edit, **(tables or {})))
        return name

    return frozen
