import pytest

from jbrnn import tables


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    """Writes text, bytes or what a function writes to a file, and reads it as a data frame."""
    folder = tmp_path_factory.mktemp("frames")

    def frame(content, name="table.csv", **flags):
        if callable(content):
            content(folder / name)
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tables.read(folder / name, **flags)

    return frame
