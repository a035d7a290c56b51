import numpy as np
import pytest
import torch
from helpers import assert_close, assert_same, plain_plan, random_examples, tiny_model
from torch.nn import functional as F

from fedmeadow.common.config.settings import Train
from fedmeadow.common.device import pick_precision
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.images.augmentation import augment, crop_flip, draw, shift
from fedmeadow.common.training.loop import learning_rate, train


def numpy_gradients(arrays, examples):
    """Back-propagation through the two-layer test model, by hand."""
    w1, b1, w2, b2 = arrays.values()
    x = examples.inputs.numpy().reshape(len(examples), -1) / 127.5 - 1
    hidden = np.maximum(x @ w1.T + b1, 0)
    scores = np.exp(hidden @ w2.T + b2)
    error = (scores / scores.sum(1, keepdims=True) - np.eye(3)[examples.labels]) / len(x)
    back = (error @ w2) * (hidden > 0)
    return dict(zip(arrays, [back.T @ x, back.sum(0), error.T @ hidden, error.sum(0)], strict=True))


def test_steps_equal_sgd_with_momentum_decay_and_clipping_in_numpy():
    model, examples = tiny_model(), random_examples(20)
    expected, velocity = model.arrays(), {}
    for _ in range(3):
        gradients = numpy_gradients(expected, examples)
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        assert norm > 0.1
        for name, gradient in gradients.items():
            step = gradient * 0.1 / norm + 0.01 * expected[name]
            velocity[name] = 0.9 * velocity.get(name, 0) + step
            expected[name] = expected[name] - 0.1 * velocity[name]
    plan = plain_plan(epochs=3, momentum=0.9, weight_decay=0.01, clip=0.1)
    assert train(model, examples, plan).steps == 3
    assert_close(model.arrays(), expected)


def test_adamw_steps_equal_its_formula_in_numpy():
    model, examples = tiny_model(), random_examples(20)
    expected, first, second = model.arrays(), {}, {}
    for step in (1, 2, 3):
        for name, gradient in numpy_gradients(expected, examples).items():
            first[name] = 0.8 * first.get(name, 0) + 0.2 * gradient
            second[name] = 0.999 * second.get(name, 0) + 0.001 * gradient**2
            size = np.sqrt(second[name] / (1 - 0.999**step)) + 1e-8
            direction = first[name] / (1 - 0.8**step) / size
            expected[name] = expected[name] - 0.01 * (direction + 0.5 * expected[name])
    plan = plain_plan(optimiser="adamw", lr=0.01, epochs=3, momentum=0.8, weight_decay=0.5)
    trained = train(model, examples, plan)
    assert_close(model.arrays(), expected, atol=1e-4)
    with pytest.raises(InputError, match="defined for SGD"):
        _ = trained.effective_steps


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_adamw_learns_in_half_precision(precision):
    model, examples = tiny_model(), random_examples(20)
    plan = plain_plan(optimiser="adamw", lr=0.01, epochs=20, momentum=0.9, precision=precision)
    train(model, examples, plan)
    assert (model(examples.inputs).argmax(1) == examples.labels).all()


def test_the_reported_loss_leaves_out_added_terms():
    model, examples, plan = tiny_model(), random_examples(9), plain_plan()
    expected = F.cross_entropy(model(examples.inputs), examples.labels).item()
    plan.terms.append(lambda batch: batch.features.sum())
    assert train(model, examples, plan).loss.item() == pytest.approx(expected)


@pytest.mark.parametrize("architecture", ["cnn", "convnet", "resnet10", "mobilenetv2"])
def test_a_step_needs_no_cpu_tensor_and_no_sync(architecture):
    """Meta tensors have no values to read back, and do not mix with CPU tensors."""
    model = tiny_model(architecture, size=16, device="meta")
    plan = plain_plan(batch_size=4, momentum=0.9, clip=1.0, weight_decay=0.1)
    plan.augment = True
    trained = train(model, random_examples(8, size=16, device="meta"), plan)
    assert (trained.loss.device.type, trained.steps) == ("meta", 2)


@pytest.mark.parametrize(("count", "steps"), [(1, 1), (2, 1), (5, 1), (33, 1), (34, 2)])
def test_batchnorm_trains_on_any_number_of_examples(count, steps):
    model = tiny_model("convnet")  # its last BatchNorm sees 1 x 1 maps
    before = model.arrays()["head.weight"]
    assert train(model, random_examples(count), plain_plan(batch_size=32)).steps == steps
    assert all(np.isfinite(array).all() for array in model.arrays().values())
    assert (model.arrays()["head.weight"] != before).any()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_keeps_fp32_weights(precision):
    models = [tiny_model(), tiny_model()]
    for model, kind in zip(models, ("fp32", precision), strict=True):
        train(model, random_examples(30), plain_plan(epochs=2, momentum=0.9, precision=kind))
    exact, half = (model.arrays() for model in models)
    assert_close(exact, half, atol=5e-3)
    assert half["head.weight"].dtype == np.float32
    assert (half["head.weight"] != exact["head.weight"]).any()


def test_dropout_and_augmentation_follow_the_plans_seed_alone():
    results = []
    for outside_seed in (1, 2):
        torch.manual_seed(outside_seed)
        model, plan = tiny_model("mobilenetv2"), plain_plan(batch_size=4)
        plan.augment = True
        train(model, random_examples(8), plan)
        results.append(model.arrays())
    assert_same(*results)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("policy", ["crop-flip-rotate", "autoaugment"])
def test_torchvisions_augmentation_repeats_and_differs_between_images(policy, channels):
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (1, 16, 16, channels), generator=generator, dtype=torch.uint8)
    images, draws = image.repeat(20, 1, 1, 1), draw(policy, 20, generator)
    draws[:, :3] = torch.tensor([4, 4, 0])  # no crop and no flip
    before = torch.get_rng_state()
    changed = augment(policy, images, draws)
    assert torch.equal(torch.get_rng_state(), before)
    assert (changed.shape, changed.dtype) == (images.shape, torch.uint8)
    assert torch.equal(changed, augment(policy, images, draws))
    assert len(changed.unique(dim=0)) > 10
    assert torch.equal(images, image.expand_as(images))


def test_a_shift_stays_within_its_bound_and_mirrors_nothing():
    images = torch.zeros(200, 8, 8, 1, dtype=torch.uint8)
    images[:, 2, 1] = 255
    places = shift(images, 1, torch.Generator().manual_seed(0)).nonzero()[:, 1:3]
    assert {*map(tuple, places.tolist())} == {(y, x) for y in (1, 2, 3) for x in (0, 1, 2)}


def test_cropping_alone_mirrors_nothing():
    draws = draw("crop", 100, torch.Generator().manual_seed(0))
    assert (draws.max(0).values.tolist(), draws.min()) == ([8, 8, 0], 0)


def test_crop_flip_equals_cropping_each_image_alone():
    images = random_examples(50, channels=3).inputs
    draws = draw("crop-flip", 50, torch.Generator().manual_seed(0))
    assert set(draws[:, :2].flatten().tolist()) == set(range(9))
    for image, (top, left, mirror), got in zip(
        images, draws, crop_flip(images, draws), strict=True
    ):
        crop = np.pad(image, ((4, 4), (4, 4), (0, 0)))[top : top + 8, left : left + 8]
        np.testing.assert_array_equal(got, crop[:, ::-1] if mirror else crop)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "exponential", "decay": 0.5}, [1, 0.5, 0.25, 0.125]),
        ({"schedule": "step", "milestones": [1, 3]}, [1, 0.1, 0.1, 0.01]),
    ],
)
def test_schedules(settings, rates):
    got = [learning_rate(Train(lr=1.0, **settings), number, 4) for number in (1, 2, 3, 4)]
    assert got == pytest.approx(rates, abs=1e-6)


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_takes_bf16_only_where_it_is_native(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert pick_precision("auto", torch.device("cpu")) == expected
