"""The in-memory images of a result, each built on first use."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

lazy from isal import igzip

from fmri_tcca.io.images import gzip


class ImageCache:
    """The nibabel images of a result, by file type.

    `builders` has a function that builds each image. `cleaned_class` is the nibabel class of a cleaned image that
    is written to a file instead, and None otherwise.
    """

    def __init__(self, builders: Mapping[str, Callable[[], Any]], cleaned_class: Any = None) -> None:
        """Store the `builders` without calling them."""
        self.builders = dict(builders)
        self.cleaned_class = cleaned_class
        self.images: dict[str, Any] = {}

    def get_image(self, file_type: str) -> Any:
        """Return the image of this `file_type`, or None if there is none."""
        if file_type in self.builders:
            self.images[file_type] = self.builders.pop(file_type)()
        return self.images.get(file_type)

    def read_cleaned_file(self, path: Path) -> ImageCache:
        """Return a cache that also has the cleaned image at `path`. Its bytes are read now, and decoded on use."""
        decode = partial(decode_image, self.cleaned_class, path.read_bytes(), gzip.is_gzip(path))
        cache = ImageCache(self.builders | {"cleaned": decode})
        cache.images.update(self.images)
        return cache

    def __getstate__(self) -> dict[str, Any]:
        """Build every image first, because the builders cannot be pickled."""
        for file_type in list(self.builders):
            self.get_image(file_type)
        return vars(self)


def decode_image(image_class: Any, content: bytes, is_compressed: bool) -> Any:
    """Return the nibabel image of `image_class` whose file has this `content`."""
    return image_class.from_bytes(igzip.decompress(content) if is_compressed else content)
