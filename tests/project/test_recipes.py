"""The manual's blocks for Hugging Face's libraries, on tiny models that need no download."""

import os
import shutil

import numpy as np
import pytest
from support.manual import ROOT, blocks

os.environ["HF_HUB_OFFLINE"] = "1"
datasets, transformers, sentence_transformers = (
    pytest.importorskip(name, reason="mep does not depend on Hugging Face's libraries")
    for name in ("datasets", "transformers", "sentence_transformers")
)
pytestmark = pytest.mark.slow
TRAINING = {"output_dir": "out", "use_cpu": True, "report_to": [], "num_train_epochs": 30}


@pytest.fixture
def run_recipe(mep):
    """Runs the `py` block that has `words`, after the page's first block, which it builds on."""
    shutil.copytree(ROOT / "sample_data", "sample_data")

    def run(page, words, **given):
        names, page = {}, ROOT / "docs" / page
        exec(blocks(page, "python")[0][1], names)
        (code,) = (code for _, code, _ in blocks(page, "py") if words in code)
        names |= given
        exec(code, names)
        return names

    return run


def test_the_trainer_learns_the_next_token(run_recipe):
    import torch

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=8, n_positions=8, n_embd=16, n_layer=1, n_head=1)
    model, tokens = transformers.GPT2LMHeadModel(config), [0, 3, 1, 4, 2]
    dataset = [{"input_ids": tokens, "labels": tokens}] * 8
    arguments = transformers.TrainingArguments(learning_rate=0.03, **TRAINING)
    run_recipe("pytorch.md", "compute_loss_func", model=model, arguments=arguments, dataset=dataset)
    assert model.eval()(torch.tensor(tokens)[None]).logits[0, :-1].argmax(-1).tolist() == tokens[1:]


def test_sentence_transformers_learn_the_pairs(run_recipe):
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models

    transformers.set_seed(0)
    anchors, documents = list("abcd"), list("wxyz")
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(anchors + documents)}, "a"))
    model = sentence_transformers.SentenceTransformer(
        modules=[StaticEmbedding(words, embedding_dim=8)], device="cpu"
    )
    run_recipe(
        "pytorch.md",
        "InBatchMEPLoss",
        model=model,
        arguments=sentence_transformers.SentenceTransformerTrainingArguments(
            learning_rate=0.2, **TRAINING
        ),
        dataset=datasets.Dataset.from_dict({"anchor": anchors, "positive": documents}),
    )
    cosines = model.similarity(model.encode(anchors), model.encode(documents))
    assert cosines.argmax(dim=1).tolist() == [0, 1, 2, 3]


def test_a_dataset_is_mapped(run_recipe):
    from mep_cli import gap

    columns = run_recipe("datasets.md", "dataset.map")["dataset"].to_dict()
    assert gap(np.float32(columns["target"]), labels=np.array(columns["label"])).min() >= 0.3
