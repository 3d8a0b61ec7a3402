"""Embeds public sets of judged queries, for docs/results/tuning.md.

pip install torch transformers
python docs/examples/embed_corpora.py SCIFACT NFCORPUS CRANFIELD XQUAD [--model NAME]

Those are folders. The results page says what each holds. It writes an .npz for each set, in about
six minutes on two cores.
"""

import argparse
import csv
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from embed_sets import MODEL, embed

MOST_TOKENS = 128


class Judged(NamedTuple):
    documents: dict[str, str]  # Texts, by their ids.
    queries: dict[str, str]
    qrels: list[tuple[str, str, int]]
    tested: set[str]  # The queries of its own test split, if it has one.


def rows_of(path: Path, delimiter: str = ",") -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def scifact(folder: Path) -> Judged:
    """Its development claims are the test, as in BEIR."""
    documents = {}
    for row in rows_of(folder / "corpus_train.csv"):
        sentences = (line.strip("[] ")[1:-1] for line in row["abstract"].split("\n"))
        documents[row["doc_id"]] = " ".join([row["title"], *sentences])
    train, test = (rows_of(folder / f"claims_{split}.csv") for split in ("train", "validation"))
    claims = {row["id"]: row for row in train + test}
    cited = ((id_, re.findall(r"\d+", row["cited_doc_ids"])) for id_, row in claims.items())
    qrels = [(id_, document, 1) for id_, own in cited for document in dict.fromkeys(own)]
    queries = {id_: row["claim"] for id_, row in claims.items()}
    return Judged(documents, queries, qrels, {row["id"] for row in test})


def nfcorpus(folder: Path) -> Judged:
    def texts(name: str) -> dict[str, str]:
        rows = map(json.loads, (folder / name).read_text(encoding="utf-8").rstrip().split("\n"))
        return {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in rows}

    train, test = (rows_of(folder / "qrels" / f"{split}.tsv", "\t") for split in ("train", "test"))
    qrels = [(row["query-id"], row["corpus-id"], int(row["score"])) for row in train + test]
    tested = {row["query-id"] for row in test}
    return Judged(texts("corpus.jsonl"), texts("queries.jsonl"), qrels, tested)


def cranfield(folder: Path) -> Judged:
    """Its codes run from 1, the best, to 4. The qrels count the queries, and ignore their ids."""

    def texts(name: str) -> dict[str, str]:
        entries = (folder / name).read_text().split(".I ")[1:]
        return {str(at): entry.partition(".W")[2] for at, entry in enumerate(entries, 1)}

    lines = map(str.split, (folder / "cranqrel").read_text().strip().split("\n"))
    qrels = [(query, own, 5 - int(code)) for query, own, code in lines if code != "-1"]
    return Judged(texts("cran.all.1400"), texts("cran.qry"), qrels, set())


def xquad(folder: Path) -> Judged:
    """A question's positive is the paragraph that it was written for."""
    articles = json.loads((folder / "xquad.en.json").read_text(encoding="utf-8"))["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    asked = [(str(at), each) for at, own in enumerate(paragraphs) for each in own["qas"]]
    return Judged(
        {str(at): paragraph["context"] for at, paragraph in enumerate(paragraphs)},
        {each["id"]: each["question"] for _, each in asked},
        [(each["id"], at, 1) for at, each in asked],
        set(),
    )


def save(name: str, judged: Judged, model: str) -> None:
    """`qrels` has the positions of a query and of a document, and a grade."""
    queries = {id_: at for at, id_ in enumerate(dict.fromkeys(line[0] for line in judged.qrels))}
    documents = {id_: at for at, id_ in enumerate(judged.documents)}
    of_queries, of_documents = ("query: ", "passage: ") if "/e5-" in model else ("", "")
    np.savez(
        f"{name}.npz",
        corpus=embed(
            [of_documents + text for text in judged.documents.values()], MOST_TOKENS, model
        ),
        queries=embed([of_queries + judged.queries[id_] for id_ in queries], MOST_TOKENS, model),
        qrels=[(queries[query], documents[own], grade) for query, own, grade in judged.qrels],
        is_tested=[id_ in judged.tested for id_ in queries],
    )


def main() -> None:
    readers = {each.__name__: each for each in (scifact, nfcorpus, cranfield, xquad)}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in readers:
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    for name, read in readers.items():
        save(name, read(getattr(options, name)), options.model)


if __name__ == "__main__":
    main()
