import pytest
from omegaconf import OmegaConf

from rlvlm.errors import UserError
from rlvlm.settings import ModelSettings, Settings
from rlvlm.settings.data import DataSettings


def validate(*overrides):
    merged = OmegaConf.merge(OmegaConf.structured(DataSettings), OmegaConf.from_dotlist(overrides))
    Settings(ModelSettings("any"), OmegaConf.to_object(merged)).validate()


def test_defaults_are_valid():
    validate()


@pytest.mark.parametrize(
    "override",
    [
        "train=3",
        "on_bad_row=ignore",
        "max_prompt_tokens=0",
        "workers=0",
        "encoding=klingon",
        "media_dir=no/such/folder",
        "prompt_template=missing.jinja",
        "prompt_template='{{ content'",
        "prompt_template='{{ 1 }}'",
        "image_path='{% if'",
        "video.fps=nan",
        "video.min_frames=-1",
        "video.max_frames=2",
        "video.max_frames=1000",
        "limits.pixels=0",
        "limits.aspect_ratio=0.5",
        "limits.row_mb=-1",
    ],
)
def test_an_invalid_value_names_its_key(override):
    key = override.partition("=")[0]
    follows = " " if key in ("prompt_template", "image_path") else "="
    with pytest.raises(UserError, match=f"^data.{key}{follows}"):
        validate(override)
