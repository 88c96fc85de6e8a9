"""The shortest run that shows whether a model works."""

from pathlib import Path

from bonsai_mlx.api.model import Model
from bonsai_mlx.engine.loading.settings import LoadSettings
from bonsai_mlx.engine.loading.startup import open_model, start_engine
from bonsai_mlx.hub.sources import is_image
from bonsai_mlx.models.loading.vision import open_vision

_CONTEXT = 1024  # Room for a template's own system message.


def try_model(path: Path, mmproj: Path | None = None) -> None:
    """Load every weight and produce one token, vector or tiny picture.

    Raise a BonsaiError if that fails, as it does when the result is not finite. A vision tower is
    read and checked, but not run.
    """
    if is_image(path):
        from bonsai_mlx import image

        image.load(path).generate("A tree", steps=1, width=16, height=16)
        return
    checkpoint = open_model(LoadSettings(path))
    if mmproj:
        tower = open_vision(path, checkpoint, mmproj)
        for name in tower.tensors:
            tower.read(name)
    settings = LoadSettings(path, context=min(_CONTEXT, checkpoint.config.context))
    with Model(start_engine(checkpoint, settings)) as model:
        if checkpoint.headless:
            model.embed("Hello")
        else:
            model.generate("Hello", raw=not checkpoint.vocabulary.chat_template, max_tokens=1)
