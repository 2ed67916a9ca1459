"""The local copies through which data at an fsspec URL, such as `s3://bucket/data`, is read."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from rankstream.models.files import reaching, without_secrets
from rankstream.offline.data.files import DataError

Location = str | os.PathLike[str]


def is_url(location: Location) -> bool:
    """Whether a location is a URL, and not a path."""
    return "://" in os.fspath(location)


@contextmanager
def local_copy(location: Location) -> Iterator[Path]:
    """A temporary copy of the file or the folder at a URL. A path is used as it is."""
    if not is_url(location):
        yield Path(location)
        return
    url, shown = os.fspath(location), without_secrets(os.fspath(location))
    with tempfile.TemporaryDirectory(prefix="rankstream-") as folder:
        with reaching(url, shown) as (files, root):
            target = Path(folder, PurePosixPath(root).name or "data")
            kind = files.info(root)["type"]
            for name in files.find(root) if kind == "directory" else [root]:
                inner = PurePosixPath(name).relative_to(root)
                if ".." not in inner.parts and not name.endswith("/"):
                    (target / inner).parent.mkdir(parents=True, exist_ok=True)
                    files.get_file(name, str(target / inner))
                    with suppress(NotImplementedError):  # `retrain` goes by a table's time.
                        os.utime(target / inner, (files.modified(name).timestamp(),) * 2)
        try:
            yield target
        except DataError as error:
            raise DataError(str(error).replace(str(target), shown.rstrip("/"))) from None
