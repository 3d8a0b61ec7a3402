"""Makes the samples of NLU++.

pip install . torch transformers safetensors
git clone https://github.com/PolyAI-LDN/task-specific-datasets
python sample_data/make_hotels.py task-specific-datasets
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from make_from_models import FOLDER, embed

FOLDS = {"train": range(2, 10), "test": range(2)}

for split, folds in FOLDS.items():
    paths = (Path(sys.argv[1], "nlupp", "data", "hotels", f"fold{fold}.json") for fold in folds)
    rows = [row for path in paths for row in json.loads(path.read_text(encoding="utf-8"))]
    texts = [row["text"] for row in rows]
    with torch.no_grad():
        vectors = embed(texts).astype(np.float16)
    table = {
        "text": texts,
        "intents": [row.get("intents", []) for row in rows],
        "embedding": pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1]),
    }
    pq.write_table(pa.table(table), FOLDER / f"hotels_{split}.parquet", use_dictionary=False)
