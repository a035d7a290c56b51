"""Small tables, texts and a tiny text encoder."""

import csv

import numpy as np
import torch

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.federation.federation import build_federation
from fedmeadow.strategies.experiment import make_experiment

SITES = ("east", "north", "west")
GOOD, BAD = ("fine", "great", "lovely", "superb"), ("awful", "bad", "broken", "poor")
OTHER = ("the", "a", "phone", "film", "meal", "was", "is", "very", "quite", "really", "and", "it")


def patients(count=150, seed=0, sites=SITES):
    """Age, smoking and the ward decide the label. Some doses are missing."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        age, smoker = int(rng.integers(30, 80)), bool(rng.integers(2))
        ward = ("cardiac", "general", "surgery")[rng.integers(3)]
        risk = (age - 55) / 5 + 2 * smoker - 3 * (ward == "surgery") + rng.logistic()
        rows.append(
            {
                "age": str(age),
                "dose": "" if number % 7 == 3 else f"{rng.uniform(0.5, 9):.2f}",
                "smoker": "yes" if smoker else "no",
                "ward": ward,
                "label": "ill" if risk > 0 else "well",
                "site": sites[number % len(sites)],
            }
        )
    return rows


def reviews(count=90, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        words = [*rng.choice(OTHER, rng.integers(2, 6)), *rng.choice((GOOD, BAD)[number % 2], 3)]
        label, site = ("good", "bad")[number % 2], SITES[number % 3]
        rows.append({"text": " ".join(rng.permutation(words)), "label": label, "site": site})
    return rows


def write_csv(file, rows, separator=",", encoding="utf-8"):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding=encoding) as stream:
        writer = csv.DictWriter(stream, list(rows[0]), delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
    return file


def by_site(folder, rows):
    """One file a site, without the column."""
    for site in {row["site"] for row in rows}:
        write_csv(folder / f"{site}.csv", without([r for r in rows if r["site"] == site], "site"))
    return folder


def without(rows, *headings):
    return [{key: cell for key, cell in row.items() if key not in headings} for row in rows]


def settings(source, changes=None):
    fixed = {"data.source": str(source), "partition.scheme": "column", "train.device": "cpu"}
    return fixed | (changes or {})


def federation(source, changes=None):
    return build_federation(make_experiment(read_tables(None, settings(source, changes))))


def run(source, out, changes=None, **keywords):
    return api.run(None, settings(source, changes), out=out, engine="inline", **keywords)


def tiny_encoder(folder):
    """A BERT of one layer with random weights, saved as the Hub would hold it."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *OTHER]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 34}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        BertModel(config).save_pretrained(folder)
    BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(folder)
    return f"hf:{folder}"
