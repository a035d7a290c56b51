"""The sources that have a name instead of a path."""

# Our name, and torchvision's class.
DOWNLOADS = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "usps": "USPS",
}
TABLES = ("breast-cancer",)
BUILT_IN = ("digits", *TABLES, *DOWNLOADS)
HUB = "hf:"  # in front of the name of a Hugging Face data set
