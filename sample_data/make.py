"""Makes the sample data. Needs scikit-learn and pyarrow: python sample_data/make.py"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    train, held_out = train_test_split(np.arange(len(digits)), test_size=500, random_state=0)
    model = LogisticRegression(C=0.1, max_iter=1000).fit(images[train] / 16, digits[train])
    scores = model.decision_function(images[held_out] / 16).astype(np.float32)
    labels = digits[held_out]

    folder = Path(__file__).parent
    np.save(folder / "scores.npy", scores)
    np.save(folder / "labels.npy", labels)
    np.save(folder / "mask.npy", labels[:, None] == np.arange(10))
    logits = pa.FixedSizeListArray.from_arrays(scores.reshape(-1), 10)
    table = pa.table({"image": held_out, "logits": logits, "label": labels})
    pq.write_table(table, folder / "digits.parquet", use_dictionary=False)


if __name__ == "__main__":
    main()
