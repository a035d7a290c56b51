"""How a model takes texts."""

from typing import cast

import torch
from torch import Tensor, nn

from fedmeadow.common.arrays import Arrays
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.inputs import Export, Networks
from fedmeadow.common.modalities.text.backbone import TOKENIZER, TextBackbone
from fedmeadow.common.modalities.text.hub import encoder_arrays
from fedmeadow.common.modalities.text.spec import TRUNCATED, UNREADABLE, TextSpec, pack_texts

_PROBES = ("", "A few words.", "1 2 3, and ?")


class TextNetworks(Networks):
    """The encoders of transformers. They take texts as bytes, which their own tokenizer reads."""

    constants = (TOKENIZER,)
    can_thaw = False

    def __init__(self, spec: TextSpec) -> None:
        self.spec = spec

    def probes(self) -> Tensor:
        return torch.from_numpy(pack_texts(_PROBES))

    def freeze(self, backbone: nn.Module, is_frozen: bool) -> None:
        cast(TextBackbone, backbone).remembers = is_frozen

    def layers(self, backbone: nn.Module) -> dict[str, nn.Module]:
        """A transformer's layers have a row for each token, and not for each example."""
        return {}

    def count(self, backbone: nn.Module, batch: Tensor) -> dict[str, int]:
        assert isinstance(backbone, TextBackbone)
        return {
            TRUNCATED: backbone.count_truncated(batch),
            UNREADABLE: backbone.count_unreadable(batch),
        }

    def build(self, architecture: str, outputs: int) -> nn.Module:
        if self.spec.encoder is None:
            raise InputError(f"The model '{architecture}' lacks the description of its encoder.")
        return TextBackbone(self.spec.encoder, outputs)

    def brought_arrays(self, architecture: str, fresh: Arrays) -> Arrays:
        return encoder_arrays(architecture, fresh)

    def export(self, backbone: nn.Module) -> Export:
        assert isinstance(backbone, TextBackbone)
        tokens = backbone.tokens(_PROBES)
        ids, mask = backbone.padded(tokens, max(map(len, tokens)))
        return Export(
            inputs={"input_ids": ids, "attention_mask": mask},
            metadata={"tokenizer": backbone.padding_tokenizer()},
            in_words="input_ids and attention_mask, int64 of shape (N, tokens). Its metadata has "
            "the tokenizer",
            axes={0: "batch", 1: "tokens"},
            features=backbone.pooled,
        )
