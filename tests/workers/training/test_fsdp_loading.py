import pytest
import torch

from rlvlm.models.adapters import ADAPTERS
from rlvlm.models.files import WeightFiles
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import blocks
from rlvlm.settings import ModelSettings
from rlvlm.workers.training.fsdp_loading import LazyModel
from tests.oracle import Oracle


@pytest.mark.parametrize("family", [*ADAPTERS, "qwen3_vl_moe-tied", "qwen3_vl_moe-untied"])
def test_a_model_read_block_by_block_is_what_from_pretrained_gives(tiny, family):
    spec = ModelSpec(ModelSettings(tiny(family)))
    source, read = LazyModel(WeightFiles(spec, None), torch.float32, lazy=True), []
    assert source.unread
    original = source.files.read
    source.files.read = lambda name: read.append(name) or original(name)
    source.fill(blocks(source.model.get_decoder())[1])
    assert read and all(".layers.1." in name for name in read)
    source.fill(source.model)
    found, expected = (
        dict([*model.named_parameters(), *model.named_buffers()])
        for model in (source.model, Oracle(tiny(family)).model)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
