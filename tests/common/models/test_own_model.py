"""Models as people write them: tried before round 1, trained, and loaded back."""

from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, part, quick_run, random_examples, tiny_model, train_with, weights
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from fedmeadow import api
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.libraries import library_model
from fedmeadow.common.models.pretrained import try_out
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.methods import Part

SHORT = {"rounds": 1, "method": "fedavg", "data.limit": 100, "partition.clients": 2}


class Plain(nn.Module):
    def __init__(self, num_classes=10, in_channels=1):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(in_channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.fc = nn.Linear(16, num_classes)

    def features(self, images):
        return F.adaptive_avg_pool2d(self.body(images), 2).flatten(1)

    def forward(self, images):
        return self.fc(self.features(images))


class Pair(Plain):
    def forward(self, images):
        return (features := self.features(images)), self.fc(features)


class Auxiliary(Plain):
    def __init__(self, num_classes, in_channels):
        super().__init__(num_classes, in_channels)
        self.aux = nn.Linear(16, num_classes)

    def forward(self, images):
        logits = self.fc(features := self.features(images))
        return {"aux": self.aux(features), "logits": logits} if self.training else logits


class Masked(Plain):
    def __init__(self, num_classes=10, in_channels=1):
        super().__init__(num_classes, in_channels)
        self.mask = nn.Parameter(torch.full((4, 4), -torch.inf).triu(1), requires_grad=False)
        self.register_buffer("again", self.mask.detach().clone())

    def forward(self, images):
        tokens = self.features(images).view(-1, 4, 4)
        return self.fc(((tokens + self.mask + self.again).softmax(-1) @ tokens).flatten(1))


class LazyTied(Plain):
    def __init__(self, num_classes, in_channels):
        super().__init__(num_classes, in_channels)
        self.lazy, self.first, self.second = nn.LazyLinear(16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.second.weight = self.first.weight
        self.register_buffer("keep", torch.arange(16) > 1)

    def forward(self, images):
        return self.fc(self.second(self.first(self.lazy(self.features(images) * self.keep))))


class TwoHeads(Auxiliary):
    def forward(self, images):
        return self.fc(features := self.features(images)), self.aux(features)


class FailsInTraining(Plain):
    def forward(self, images):
        return self.fc(self.features(images[:, :0] if self.training else images))


class Squeezes(Plain):
    def forward(self, images):
        return self.fc(self.features(images).squeeze())


class Unfolds(Plain):
    def forward(self, images):
        return self.fc(F.unfold(images, 4, stride=4).mean(2))


def name_of(kind):
    return f"{__name__}:{kind.__name__}"


@pytest.mark.parametrize("kind", [Pair, Auxiliary])
def test_a_second_output_changes_nothing(tmp_path, kind):
    for own in (kind, Plain):
        quick_run(tmp_path / own.__name__, SHORT | {"model.name": name_of(own)})
    trained = {k: v for k, v in weights(tmp_path / kind.__name__).items() if "aux" not in k}
    assert_same(trained, weights(tmp_path / "Plain"))


@pytest.mark.parametrize("kind", [Masked, LazyTied, Pair])
def test_it_trains_and_its_weights_load_back_into_its_class(tmp_path, kind):
    quick_run(tmp_path / "run", SHORT | {"model.name": kind})
    model = api.load_model(tmp_path / "run", factory=name_of(kind))
    assert not model.head.weight.equal(tiny_model(name_of(kind), classes=10).head.weight)
    api.export(model, tmp_path / "own.safetensors")
    (own := kind(10, 1).eval()).load_state_dict(load_file(tmp_path / "own.safetensors"))
    images = random_examples(5).inputs
    output = own(images.permute(0, 3, 1, 2) / 127.5 - 1)
    torch.testing.assert_close(output[1] if kind is Pair else output, model(images))


def test_an_object_and_a_methods_class_train_and_the_object_takes_the_weights(tmp_path):
    calls, own = [], Plain()

    class Counting(Part):
        name = "counting"

        def train(self, local, proceed):
            calls.append(local.model.head.weight.equal(own.fc.weight))
            return proceed()

    keys = SHORT | {"model.name": own, "method": [Counting, "ccvr"]}
    with pytest.raises(InputError, match='engine="inline"'):
        quick_run(tmp_path / "ray", keys, engine="ray")
    quick_run(tmp_path / "run", keys)
    assert calls == [True, True]
    api.load_into(own, tmp_path / "run")
    model, images = api.load_into(own, tmp_path / "run"), random_examples(5).inputs
    torch.testing.assert_close(own.eval()(images.permute(0, 3, 1, 2) / 127.5 - 1), model(images))
    with pytest.raises(InputError, match=r"api.load_into"):
        api.export(model, tmp_path / "own.safetensors")


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        (name_of(TwoHeads), 8, "return only the logits"),
        (name_of(FailsInTraining), 8, "in training mode: RuntimeError"),
        (name_of(Squeezes), 8, "in evaluation mode.*squeeze"),
        (name_of(Unfolds), 7, "sees only 4 of 7 pixels"),
        (
            "timm:vit_tiny_patch16_224",
            28,
            "sees only 16 of 28 pixels a side. Set data.image-size = 32",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_round_1(tmp_path, name, size, message):
    with pytest.raises(InputError, match=message):
        quick_run(tmp_path, SHORT | {"model.name": name, "data.image-size": size})
    assert not (tmp_path / "metrics.jsonl").exists()


def test_weights_of_five_dimensions_are_no_obstacle():
    spec = ModelSpec(
        architecture="timm:lambda_resnet26t", classes=("a", "b"), channels=3, image_size=32
    )
    assert try_out(spec, strict=True) is None


def test_the_old_names_in_torchvisions_files_are_mended(monkeypatch):
    names = {
        "denselayer12.norm.1.bias": "denselayer12.norm1.bias",
        "encoder_layer_0.mlp.linear_2.bias": "encoder_layer_0.mlp.3.bias",
    }
    library = library_model("torchvision:densenet121")
    file = SimpleNamespace(get_state_dict=lambda **_: names)
    monkeypatch.setattr(type(library), "_weights", lambda *_: file)
    assert library.download(None) == {new: new for new in names.values()}


def test_class_weights_make_each_class_count_alike():
    examples, model = random_examples(40), tiny_model()
    losses = F.cross_entropy(model(examples.inputs), examples.labels, reduction="none")
    expected = torch.stack([losses[examples.labels == c].mean() for c in range(3)]).mean()
    _, trained = train_with(part("class-weights"), model, examples)
    assert float(trained.loss) == pytest.approx(expected.item(), abs=1e-6)
