"""Makes the sample of SciFact.

pip install . torch transformers safetensors
python sample_data/make_scifact.py SCIFACT

That folder is as docs/results/tuning.md describes it.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from make_from_models import FOLDER

sys.path.append(str(FOLDER.parent / "docs" / "examples"))
from embed_corpora import MOST_TOKENS, rows_of, scifact
from embed_sets import embed

CITED, DOCUMENTS, SCIFACT = 160, 600, FOLDER / "scifact"

documents, claims, qrels, tested = scifact(source := Path(sys.argv[1]))
titles = {row["doc_id"]: row["title"] for row in rows_of(source / "corpus_train.csv")}
cited = np.random.default_rng(0).permutation(sorted({line[1] for line in qrels}))[:CITED]
asked = {claim: claims[claim] for claim, document, _ in qrels if document in cited}
qrels = [line for line in qrels if line[0] in asked]
queries = embed(list(asked.values()), MOST_TOKENS)
corpus, ids = embed(list(documents.values()), MOST_TOKENS), np.array(list(documents))

# The claims' own abstracts, and then those that rank highest for one of them.
ranks = (-np.float32(queries) @ np.float32(corpus).T).argsort().argsort().min(axis=0)
ranks[np.isin(ids, [line[1] for line in qrels])] = -1
chosen = np.sort(np.argsort(ranks, kind="stable")[:DOCUMENTS])

(SCIFACT / "corpus").mkdir(parents=True, exist_ok=True)
for at, rows in enumerate(np.array_split(chosen, 2)):
    table = {
        "_id": ids[rows],
        "title": [titles[id_] for id_ in ids[rows]],
        "emb": pa.FixedSizeListArray.from_arrays(corpus[rows].reshape(-1), corpus.shape[1]),
    }
    path = SCIFACT / "corpus" / f"part-{at}.parquet"
    pq.write_table(pa.table(table), path, use_dictionary=False, compression="zstd")
np.save(SCIFACT / "queries.npy", queries)
lines = (json.dumps({"_id": id_, "text": text}) + "\n" for id_, text in asked.items())
(SCIFACT / "queries.jsonl").write_text("".join(lines))
for split in ("train", "test"):
    own = [line for line in qrels if (line[0] in tested) == (split == "test")]
    lines = (
        "\t".join(map(str, line)) + "\n" for line in [("query-id", "corpus-id", "score"), *own]
    )
    (SCIFACT / f"{split}.tsv").write_text("".join(lines))
