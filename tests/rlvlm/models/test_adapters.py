import pytest
import torch
import transformers as tf

from rlvlm.models.adapters import ADAPTERS
from tests.tiny import smolvlm


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_a_grid_of_27_patches_reads_the_same_positions_in_bf16(family):
    config, processor = smolvlm(family)
    config.vision_config.image_size = 27 * 8
    read = []
    for dtype in (torch.float32, torch.bfloat16):
        model = tf.AutoModelForImageTextToText.from_config(config).to(dtype)
        ADAPTERS[family](config, processor).correct(model)
        tower = model.model.vision_model
        tower.embeddings.position_embedding.register_forward_pre_hook(
            lambda _, a: read.append(a[0])
        )
        tower(torch.ones(1, 3, 27 * 8, 27 * 8, dtype=dtype))
    assert torch.equal(*read)
