"""Image files, as prompts bring them."""

from bonsai_mlx.base.arrays import Bytes


class ImageFile:
    """An image whose header has been checked, and whose pixels are not yet decoded."""

    width: int  # Once the image is upright.
    height: int
    digest: bytes  # Of the file.

    def pixels(self, width: int, height: int) -> Bytes:
        """Decode the image, and stretch it to RGB [height, width, 3]. Raises InputError."""
        raise NotImplementedError
