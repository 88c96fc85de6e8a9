"""Pictures from prompts, with PrismML's Bonsai-Image."""

from bonsai_mlx.image.picture import Picture
from bonsai_mlx.image.pipeline import ImageModel, load

__all__ = ["ImageModel", "Picture", "load"]
