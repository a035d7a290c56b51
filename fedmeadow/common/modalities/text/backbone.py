"""A transformer with its tokenizer: from a text's bytes to one vector."""

import copy
import hashlib
import inspect
import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedmeadow.common.errors import InputError, explain, import_extra
from fedmeadow.common.modalities.published import hub
from fedmeadow.common.modalities.published.lora import add_adapters
from fedmeadow.common.modalities.text.feature_store import remembered
from fedmeadow.common.modalities.text.legibility import is_unreadable
from fedmeadow.common.modalities.text.spec import MOST_BYTES, TextEncoder, unpack_texts

TOKENIZER = "tokenizer"
# A batch's length is a multiple of the first, and it has about the second.
_STEP = 4
_TOKENS = 256
_SAMPLED = 1024  # weights of each array, to tell two encoders apart


class TextBackbone(nn.Module):
    """A text encoder, whose features have the mean square 1, with a linear head."""

    tokenizer: Tensor
    remembers = False  # whether it is frozen for a run, and so computes each text's features once

    def __init__(self, encoder: TextEncoder, outputs: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.transformer = _transformer(encoder)
        self.features = int(self.transformer.config.hidden_size)
        self._padding = int(getattr(self.transformer.config, "pad_token_id", None) or 0)
        self.register_buffer(TOKENIZER, torch.zeros(encoder.tokenizer_bytes, dtype=torch.uint8))
        self.fc: nn.Module = nn.Linear(self.features, outputs)
        self._identity = ""
        self.register_load_state_dict_post_hook(_forget_identity)  # type: ignore[no-untyped-call]

    def forward(self, packed: Tensor) -> Tensor:
        """Return the outputs for stored texts. Once the head is taken off, they are features."""
        outputs: Tensor = self.fc(self._features(packed))
        return outputs

    def _features(self, packed: Tensor) -> Tensor:
        texts = unpack_texts(packed.cpu().numpy())
        if self.remembers:
            self._identity = self._identity or self._identify()
            features = remembered(self._identity, texts, self.features, self._frozen_features)
            return torch.from_numpy(features).to(packed.device)
        if not torch.is_grad_enabled():
            return self._each_alike(texts)
        tokens = self.tokens(texts)
        return self.pooled(*self.padded(tokens, max(map(len, tokens))))

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the numbers of each text's tokens. An empty text has one for padding."""
        return [encoded.ids or [self._padding] for encoded in self._encode(texts)]

    def count_truncated(self, packed: Tensor) -> int:
        """Return how many of these stored texts are longer than it reads."""
        filled = packed[:, MOST_BYTES - 1 :].any(1).tolist()
        encoded = self._encode(unpack_texts(packed.cpu().numpy()))
        return sum(bool(cut or text.overflowing) for cut, text in zip(filled, encoded, strict=True))

    def count_unreadable(self, packed: Tensor) -> int:
        """Return how many of these stored texts are in a script that its tokenizer lacks."""
        tokenizer = self._tokenizer()
        return sum(is_unreadable(text, tokenizer) for text in unpack_texts(packed.cpu().numpy()))

    def padding_tokenizer(self) -> str:
        """Return its tokenizer's JSON, set to truncate and to pad a batch as the model does."""
        tokenizer = copy.deepcopy(self._tokenizer())
        tokenizer.enable_padding(pad_id=self._padding)
        return str(tokenizer.to_str())

    def padded(self, tokens: Sequence[list[int]], length: int) -> tuple[Tensor, Tensor]:
        """Return the tokens' numbers at this length, and the attention mask."""
        ids = torch.tensor([text + [self._padding] * (length - len(text)) for text in tokens])
        mask = torch.arange(length) < torch.tensor(list(map(len, tokens)))[:, None]
        return ids.to(self.tokenizer.device), mask.long().to(self.tokenizer.device)

    def pooled(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return the features of padded tokens."""
        states = self.transformer(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        if self.encoder.pooling == "last":
            mask = mask - F.pad(mask[:, 1:], (0, 1))  # padding is on the right
        first = self.encoder.pooling == "first"
        summed = states[:, 0] if first else (states * mask[..., None]).sum(1)
        features: Tensor = F.normalize(summed, dim=1) * self.features**0.5
        return features

    def _each_alike(self, texts: Sequence[str]) -> Tensor:
        """A text's length alone decides the shape of its batch, so no neighbour changes a bit."""
        by_length: dict[int, list[int]] = {}
        tokens = self.tokens(texts)
        for row, text in enumerate(tokens):
            length = min(math.ceil(len(text) / _STEP) * _STEP, self.encoder.max_tokens)
            by_length.setdefault(length, []).append(row)
        features = torch.empty(len(texts), self.features, device=self.tokenizer.device)
        for length, rows in by_length.items():
            size = max(_TOKENS * (16 if self.tokenizer.is_cuda else 1) // length, 1)
            for batch in (rows[at : at + size] for at in range(0, len(rows), size)):
                full = [tokens[row] for row in batch + batch[:1] * (size - len(batch))]
                features[batch] = self.pooled(*self.padded(full, length))[: len(batch)]
        return features

    @torch.no_grad()
    def _frozen_features(self, texts: Sequence[str]) -> np.ndarray:
        self.transformer.eval()
        with torch.autocast(self.tokenizer.device.type, enabled=False):
            return self._each_alike(texts).cpu().numpy()

    def _encode(self, texts: Sequence[str]) -> list[Any]:
        return list(map(self._tokenizer().encode, texts))

    def _tokenizer(self) -> Any:
        return _read_tokenizer(self.tokenizer.cpu().numpy().tobytes(), self.encoder)

    def _identify(self) -> str:
        """Return a digest of all that decides the bits of its features."""
        library = hub.transformers().__version__
        machine = self.tokenizer.device.type, torch.backends.cpu.get_cpu_capability()
        about = self.encoder, library, torch.__version__, machine, torch.get_num_threads()
        digest = hashlib.sha256(repr(about).encode() + self.tokenizer.cpu().numpy().tobytes())
        for weights in map(torch.flatten, self.transformer.state_dict().values()):
            digest.update(weights[:: len(weights) // _SAMPLED + 1].cpu().numpy().tobytes())
        return digest.hexdigest()[:24]


def encoder_config(settings: Mapping[str, Any]) -> Any:
    """Return the configuration of an architecture that transformers itself holds."""
    known = hub.transformers().models.auto.modeling_auto
    family = settings.get("model_type") if isinstance(settings, dict) else None
    if family not in (
        *known.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    ):
        raise InputError(
            f"model.name: '{family}' is no text encoder that transformers holds itself, and no "
            "model's own code is run."
        )
    config = hub.safe_config(settings)
    if config.is_encoder_decoder or config.sub_configs or "auto_map" in settings:
        raise InputError(
            f"model.name: this '{family}' needs its own code, or is more than a text encoder. "
            "Choose one like BERT or RoBERTa."
        )
    return config


def check_prompt(encoder: TextEncoder, stored: bytes) -> None:
    """Refuse a prompt that the tokenizer would misread, or that would crowd out the text."""
    for token in json.loads(stored)["added_tokens"]:
        if token["special"] and token["content"] in encoder.prompt:
            raise InputError(
                f"The encoder's prompt holds the special token {token['content']!r}, which would "
                "be read as plain text. Set model.prompt to one without it."
            )
    if _read_tokenizer(stored, encoder).encode("a").overflowing:
        raise InputError(
            f"The encoder's prompt leaves none of its {encoder.max_tokens} tokens for the text. "
            "Shorten model.prompt, or raise model.max-tokens."
        )


def _transformer(encoder: TextEncoder) -> Any:
    transformers = hub.transformers()
    config = encoder_config(json.loads(encoder.config))
    kind = transformers.MODEL_MAPPING[type(config)]
    unpooled = (
        {"add_pooling_layer": False}
        if "add_pooling_layer" in inspect.signature(kind).parameters
        else {}
    )
    with hub.quiet_transformers():
        module = transformers.AutoModel.from_config(config, trust_remote_code=False, **unpooled)
        add_adapters(module, encoder.lora_rank)
    return module


def _forget_identity(backbone: TextBackbone, _keys: object) -> None:
    backbone._identity = ""


@lru_cache(maxsize=2)
def _read_tokenizer(stored: bytes, encoder: TextEncoder) -> Any:
    """The prompt and the lower case are its own steps, so an exported one takes them too."""
    tokenizers = import_extra("tokenizers", hub.EXTRA, "A text model")
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(stored)
    except Exception as error:
        raise InputError(f"The model's tokenizer cannot be read: {explain(error)}") from None
    tokenizer.no_padding()
    tokenizer.enable_truncation(encoder.max_tokens)
    steps = []
    if encoder.prompt:
        steps.append(tokenizers.normalizers.Prepend(encoder.prompt))
    if encoder.lower_case:
        steps.append(tokenizers.normalizers.Lowercase())
    if steps:
        if tokenizer.normalizer is not None:
            steps.append(tokenizer.normalizer)
        tokenizer.normalizer = tokenizers.normalizers.Sequence(steps)
    return tokenizer
