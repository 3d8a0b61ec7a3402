"""`tune`: what it gains, what its figures mean, and what it writes."""

import io
import json
import signal
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from sklearn.metrics import ndcg_score
from support.files import json_lines, save_table
from support.heads import moves
from support.processes import start, wait_until

JOB = "tune q.npy --labels y.npy --cosine c.npy"
JUDGED = "q.npy --query-ids q.txt --qrels qrels.tsv --class-ids c.txt"


def unit(vectors):
    vectors = np.asarray(vectors, float)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class World:
    """The first `asked` documents have queries, which lean away from them in a way of their own."""

    def __init__(self, documents=300, asked=40, width=24, seed=0):
        self.random, self.asked = np.random.default_rng(seed), asked
        self.corpus = np.float32(self.random.normal(size=(documents, width)))
        self.leanings = unit(self.corpus) + unit(self.random.normal(size=(documents, width)))

    def queries(self, count, labels=None):
        labels = self.random.integers(self.asked, size=count) if labels is None else labels
        noise = unit(self.random.normal(size=(count, self.corpus.shape[1])))
        return np.float32(self.leanings[labels] + noise), labels

    def save(self, count=160):
        queries, labels = self.queries(count)
        for name, array in (("c", self.corpus), ("q", queries), ("y", labels)):
            np.save(name, array)
        save_judged(labels[:, None] == np.arange(len(self.corpus)))
        return self


def save_judged(grades, query="q{}", document="d{}"):
    Path("q.txt").write_text("".join(f"{query.format(at)}\n" for at in range(len(grades))))
    Path("c.txt").write_text("".join(f"{document.format(at)}\n" for at in range(grades.shape[1])))
    line = f"{query}\t{document}\t{{:.0f}}\n"
    lines = (line.format(q, d, grades[q, d]) for q, d in np.argwhere(grades))
    Path("qrels.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))


def ndcg(corpus, queries, labels):
    return ndcg_score(labels[:, None] == np.arange(len(corpus)), queries @ corpus.T, k=10)


@pytest.fixture
def world(mep):
    return World().save()


@pytest.fixture
def tuned(mep, world):
    """What the plainest job gives, to which all other forms of it are held."""
    mep(f"{JOB} --strength 2 -o plain.npy")
    return np.load("plain.npy")


@pytest.mark.parametrize("product", ["cosine", "dot"])
@pytest.mark.parametrize("documents", [300, 9000])  # Whole rows, and the search.
def test_fresh_queries_gain_as_the_held_out_ones_did(mep, product, documents):
    world = World(documents).save(240)
    report = mep(f"tune q.npy --labels y.npy --{product} c.npy --json").json
    new, (queries, labels) = np.load("c.tuned.npy"), world.queries(500)
    before, after = (unit(each) if product == "cosine" else each for each in (world.corpus, new))
    assert ndcg(after, queries, labels) > ndcg(before, queries, labels) + 0.15
    assert report["ndcg_after"] == pytest.approx(ndcg(after, queries, labels), abs=0.06)
    assert report["ndcg_before"] == pytest.approx(ndcg(before, np.load("q.npy"), np.load("y.npy")))
    assert report["ndcg_after"] == report["ndcg_by_strength"][report["strength"]]
    moved = np.flatnonzero((new != world.corpus).any(axis=1))
    assert report["documents_moved"] == len(moved) and set(moved) <= set(np.load("y.npy"))
    lengths = (np.linalg.norm(each, axis=1) for each in (new, world.corpus))
    np.testing.assert_allclose(*lengths, rtol=1e-6)
    others = world.queries(1000, world.random.integers(world.asked, documents, size=1000))
    assert ndcg(after, *others) > ndcg(before, *others) - 0.01


def test_a_step_is_the_projection(mep, kernel):
    """Of a single query, whose step is solved at once."""
    corpus, query = unit(np.random.default_rng(0).normal(size=(12, 5))), unit([[1, 2, 3, 4, 5]])
    for name, array in (("c", corpus), ("q", query), ("y", [3])):
        np.save(name, array)
    report = mep(f"{JOB} --strength 1 --kernel {kernel} --json").json
    rise = moves(query @ corpus.T, np.arange(12)[None] == 3, 0.6)[0, 3]
    corpus[3] = unit(corpus[3] + query * rise / (1 + 8))
    np.testing.assert_allclose(np.load("c.tuned.npy"), corpus, atol=1e-6)
    assert (report["rows_held_out"], report["ndcg_after"], report["kernel"]) == (0, None, kernel)


@pytest.mark.parametrize("documents", [60, 9000])
def test_the_held_out_figure_is_that_of_the_whole_tuned_corpus(mep, documents):
    """With two keys, each half is judged by what the other alone would make of the corpus."""
    world = World(documents, asked=20)
    (queries, labels), keys = world.queries(80), np.arange(80) % 2
    np.save("c", world.corpus)
    np.savez("a", x=queries, y=labels, key=keys)
    job = "--labels :y --cosine c.npy --strength 3"
    report, found = mep(f"tune a.npz:x {job} --split-by :key --json").json, []
    for key in (0, 1):
        np.savez("half", x=queries[keys != key], y=labels[keys != key])
        mep(f"tune half.npz:x {job}")
        found.append(ndcg(unit(np.load("c.tuned.npy")), queries[keys == key], labels[keys == key]))
    assert report["ndcg_after"] == pytest.approx(np.mean(found), abs=1e-6)
    is_new = [label not in labels[keys != key] for label, key in zip(labels, keys, strict=True)]
    assert report["rows_unshared_held_out"] == sum(is_new) > 0
    of_new = ndcg(unit(world.corpus), queries[is_new], labels[is_new])
    assert report["unshared_ndcg_before"] == pytest.approx(of_new)


@pytest.mark.parametrize("options", ["", "--min-grade 2"])
def test_ndcg_is_that_of_stats_with_grades_copies_and_missing_documents(mep, options):
    world = World(500)
    world.corpus[250:] = world.corpus[:250]
    queries, labels = world.queries(100)
    for name, array in (("c", world.corpus), ("q", queries)):  # Their products are then exact.
        np.save(name, np.round(array * 512))
    grades = world.random.integers(1, 4, (100, 510)) * (world.random.random((100, 510)) < 0.01)
    grades[np.arange(100), labels], grades[0, :400] = 3, 2
    save_judged(grades)
    Path("c.txt").write_text("".join(f"d{at}\n" for at in range(500)))
    job = f"{JUDGED} --dot c.npy {options} --json"
    report, stats = mep(f"tune {job}").json, mep(f"stats {job}").json
    assert report["ndcg_before"] == pytest.approx(stats["ndcg_at_10"])
    assert report["positives_missing"] == stats["positives_missing"] > 0


@pytest.mark.parametrize(("queries", "seed"), [(1, 0), (20, 1), (20, 2), (300, 3), (300, 4)])
def test_qrels_that_teach_nothing_leave_the_corpus(mep, queries, seed):
    world = World(60, seed=seed).save(queries)
    np.save("y", world.random.integers(60, size=queries))
    assert "The corpus is left as it was." in mep(JOB).err
    assert np.load("c.tuned.npy").tobytes() == world.corpus.tobytes()
    mep(f"{JOB} --moved-only")
    assert pq.read_table("c.moved.parquet").to_pydict() == {"id": [], "embedding": []}


def test_twenty_queries_can_be_enough(mep):
    World(asked=2).save(20)
    report = mep(f"{JOB} --json").json
    assert report["ndcg_after"] > report["ndcg_before"] and report["documents_moved"] == 2


@pytest.mark.parametrize(("noise", "keys"), [(0, ""), (0.03, ""), (0.2, "--split-by k.npy")])
def test_copies_of_a_query_do_not_pass_for_a_gain(mep, noise, keys):
    """Each query is for a document of its own, and was typed eight times."""
    world = World()
    queries, labels = (each.repeat(8, 0) for each in world.queries(40, np.arange(40)))
    queries = queries + noise * world.random.normal(size=queries.shape)
    for name, array in (("c", world.corpus), ("q", queries), ("y", labels), ("k", labels)):
        np.save(name, array)
    report = mep(f"{JOB} {keys} --json").json
    assert report["strength"] == 0 and report["rows_unshared_held_out"] == 320
    assert not keys or mep(f"{JOB} --json").json["strength"] > 0


def test_many_copies_of_two_spellings_are_held_out_together(mep):
    world = World()
    queries, labels = (each.repeat(2, 0) for each in world.queries(40, np.arange(40)))
    queries = queries + 0.03 * world.random.normal(size=queries.shape)
    for name, array in (
        ("c", world.corpus),
        ("q", queries.repeat(20, 0)),
        ("y", labels.repeat(20)),
    ):
        np.save(name, array)
    report = mep(f"{JOB} --json").json
    assert report["strength"] == 0 and report["rows_unshared_held_out"] == report["rows_held_out"]


def test_users_who_share_some_queries_are_still_held_out(mep, world):
    rows = np.append(np.arange(160), np.arange(40))
    for name in ("q", "y"):
        np.save(name, np.load(f"{name}.npy")[rows])
    np.save("k", world.random.integers(10, size=200))
    report = mep(f"{JOB} --split-by k.npy --json").json
    assert report["rows_held_out"] == 200 and report["ndcg_after"] > report["ndcg_before"] + 0.1


@pytest.mark.slow
def test_copies_are_hidden_among_more_queries_than_may_be_held_out(mep):
    world = World(3000, width=48)
    queries, labels = (each.repeat(4, 0) for each in world.queries(3000, np.arange(3000)))
    for name, array in (("c", world.corpus), ("q", queries), ("y", labels)):
        np.save(name, array)
    report = mep(f"{JOB} --json").json
    assert report["rows_unshared_held_out"] == report["rows_held_out"] > 1500


def test_a_gain_is_not_bought_with_the_queries_for_new_documents(mep):
    """All queries look alike, so a document that is often asked for rises for every one."""
    world = World(400, asked=3, width=64)
    queries, labels = world.queries(500, np.append(np.arange(300) % 3, np.arange(100, 300)))
    queries = unit(queries) + 2 * unit(np.ones((1, 64)))
    queries[:300] -= 0.9 * unit(world.leanings[labels[:300]])
    for name, array in (("c", world.corpus), ("q", queries), ("y", labels)):
        np.save(name, array)
    report = mep(f"{JOB} --json").json
    forced = mep(f"{JOB} --strength {np.argmax(report['ndcg_by_strength'])} --json").json
    assert forced["unshared_ndcg_after"] < forced["unshared_ndcg_before"] - 0.03
    assert 0 < report["strength"] < forced["strength"]
    assert report["unshared_ndcg_after"] > forced["unshared_ndcg_after"]


def test_a_query_that_is_a_document(mep, refused):
    world = World()
    queries, labels = world.queries(100)
    np.save("q", queries)
    np.save("c", np.vstack([queries, world.corpus]))
    save_judged(np.eye(400)[100 + labels], query="d{}")
    job = f"{JUDGED} --cosine c.npy"
    refused(f"tune {job}", "--own-id ignore", "--own-id keep")
    for how in ("ignore", "keep"):
        report, stats = (mep(f"{c} {job} --own-id {how} --json").json for c in ("tune", "stats"))
        assert report["ndcg_before"] == pytest.approx(stats["ndcg_at_10"])


def test_a_corpus_that_was_tuned_before(mep, world):
    save_table("c.parquet", emb=list(world.corpus))
    mep("tune q.npy --labels y.npy --cosine c.parquet -o once.parquet")
    again = mep("tune q.npy --labels y.npy --cosine once.parquet")
    assert "was tuned before" in again.err and "left as it was" in again.err


def test_class_names_are_tuned_and_then_predict(mep):
    world = World(10, asked=10, width=8)
    (queries, labels), (fresh, truth) = world.queries(150), world.queries(300)
    names = np.array(list("abcdefghij"))
    save_table("names.parquet", name=names, emb=list(world.corpus))
    save_table("rows.parquet", x=list(queries), y=names[labels])
    np.save("new", fresh)
    mep("tune rows.parquet:x --labels :y --cosine names.parquet:emb --class-ids names.parquet:name")
    right = []
    for path in ("names.parquet", "names.tuned.parquet"):
        mep(f"predict new.npy --cosine {path}:emb --class-ids {path}:name -o p.parquet")
        answers = pq.read_table("p.parquet").to_pydict()
        cosines = unit(fresh) @ unit(pq.read_table(path)["emb"].to_pylist()).T
        assert answers["prediction"] == names[cosines.argmax(axis=1)].tolist()
        np.testing.assert_allclose(answers["score"], cosines.max(axis=1), atol=1e-6)
        right.append(np.mean(answers["prediction"] == names[truth]))
    assert right[1] > right[0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_keeps_the_dtype_and_the_other_arrays(mep, world, tuned, dtype):
    arrays = {"emb": world.corpus.astype(dtype), "years": np.arange(300)}
    safetensors.numpy.save_file(arrays, "c.safetensors", {"model": "m"})
    mep("tune q.npy --labels y.npy --labels-are positions --cosine c.safetensors:emb --strength 2")
    with safetensors.safe_open("c.tuned.safetensors", "np") as file:
        new, years, notes = file.get_tensor("emb"), file.get_tensor("years"), file.metadata()
    assert (new.dtype, years.tolist(), notes["model"]) == (dtype, list(range(300)), "m")
    assert new[40:].tobytes() == arrays["emb"][40:].tobytes()
    np.testing.assert_allclose(np.float32(new), tuned, atol=0.05 if new.itemsize == 2 else 1e-4)


def save_shards(world, folder="corpus"):
    for name, rows in (
        ("lang=de/0", slice(25)),
        ("lang=de/1", slice(0)),
        ("lang=en/2", slice(25, 300)),
    ):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        ids, vectors = [f"d{at}" for at in range(300)][rows], world.corpus[rows].reshape(-1)
        save_table(
            f"{folder}/{name}.parquet",
            _id=pa.array(ids, pa.string()),
            emb=pa.FixedSizeListArray.from_arrays(vectors, 24),
            text=pa.array([f"=text, {id_}" for id_ in ids], pa.string()),
        )


SHARDS = "tune q.npy --query-ids q.txt --qrels qrels.tsv --cosine corpus:emb --class-ids corpus:_id"


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def test_shards_come_back_as_they_were(mep, world, tuned, piped):
    save_shards(world)
    mep(f"{SHARDS} --strength 2 -o out/")
    assert names_in("out") == names_in("corpus")
    old, new = pq.read_table("corpus"), pq.read_table("out")
    assert new.schema == old.schema and new.drop("emb") == old.drop("emb")
    np.testing.assert_array_equal(new["emb"].to_pylist(), tuned)
    stream = pa.ipc.open_stream(io.BytesIO(piped(f"{SHARDS} --strength 2 -o -"))).read_all()
    assert stream.to_pydict() == new.to_pydict()
    moved = np.flatnonzero((tuned != world.corpus).any(axis=1))
    for output in ("moved.parquet", "moved/"):
        mep(f"{SHARDS} --strength 2 --moved-only -o {output}")
        assert pq.read_table(output).to_pydict() == new.take(moved).to_pydict()


def test_moved_only_gives_the_ids_of_arrays(mep, world, tuned):
    moved = np.flatnonzero((tuned != world.corpus).any(axis=1))
    mep(f"tune {JUDGED} --cosine c.npy --strength 2 --moved-only -o m.jsonl")
    lines = json_lines("m.jsonl")
    assert [line["id"] for line in lines] == [f"d{at}" for at in moved]
    np.testing.assert_array_equal(np.float32([line["embedding"] for line in lines]), tuned[moved])
    Path("parts").mkdir()
    np.save("parts/0", world.corpus[:7])
    np.save("parts/1", world.corpus[7:])
    mep("tune q.npy --labels y.npy --cosine parts --strength 2 --moved-only -o moved")
    assert pq.read_table("moved")["id"].to_pylist() == moved.tolist()


def test_text_and_other_layouts(mep, world, tuned):
    job, names = "tune q.npy --labels y.npy --strength 2 --cosine", [f"e{at}" for at in range(24)]
    frame = pd.DataFrame(world.corpus.astype(float), columns=names).assign(title='a "b"; c')
    frame[["title", *sorted(names)]].to_csv("c.csv", sep=";", index=False)
    mep(f"{job} c.csv")
    new = pd.read_csv("c.tuned.csv", sep=";", converters=dict.fromkeys(names, float))
    assert list(new) == ["title", *sorted(names)] and new[40:].equals(frame[list(new)][40:])
    np.testing.assert_allclose(new[names], tuned, atol=1e-4)

    lines = ({"id": f"d{at}", "data": {"v": own.tolist()}} for at, own in enumerate(world.corpus))
    Path("c.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    mep(f"{job} c.jsonl:data.v")
    new = [line["data"]["v"] for line in json_lines("c.tuned.jsonl")]
    np.testing.assert_allclose(new, tuned, atol=1e-4)

    save_table("wrapped.parquet", v=[[own] for own in world.corpus])
    mep(f"{job} wrapped.parquet")
    new = pq.read_table("wrapped.tuned.parquet")["v"].to_pylist()
    np.testing.assert_array_equal(new, tuned[:, None])


def test_word2vec_keeps_its_first_line(mep, world):
    lines = [f"d{at} {' '.join(map(repr, own.tolist()))}" for at, own in enumerate(world.corpus)]
    Path("c.vec").write_text("\n".join(["300 24", *lines, ""]))
    mep("tune q.npy --query-ids q.txt --qrels qrels.tsv --cosine c.vec --class-ids c.vec:0")
    first, *new = Path("c.tuned.vec").read_text().splitlines()
    assert first == "300 24" and new[:40] != lines[:40]
    assert [line.split()[0] for line in new] == [f"d{at}" for at in range(300)]
    np.testing.assert_array_equal(np.loadtxt(new[40:], usecols=range(1, 25)), world.corpus[40:])


def test_shards_with_a_column_for_each_dimension_in_orders_of_their_own(mep, world, tuned):
    names = [f"a_long_dimension_{at}" for at in range(24)]
    frame = pd.DataFrame(world.corpus, columns=names)
    Path("wide").mkdir()
    frame[:20].to_parquet("wide/0.parquet", index=False)
    frame[20:][names[::-1]].to_parquet("wide/1.parquet", index=False)
    mep("tune q.npy --labels y.npy --cosine wide --strength 2 -o out")
    parts = [pd.read_parquet(f"out/{at}.parquet") for at in range(2)]
    assert list(parts[1]) == names[::-1]
    np.testing.assert_array_equal(pd.concat(parts)[names], tuned)


def test_queries_in_shards_and_in_a_pipe(mep, world, tuned, piped):
    queries, labels = np.load("q.npy"), np.load("y.npy")
    Path("asked").mkdir()
    for name, rows in (("0", slice(50)), ("1", slice(50, None))):
        save_table(f"asked/{name}.parquet", x=list(queries[rows]), y=labels[rows])
    mep("tune asked:x --labels :y --cosine c.npy --strength 2")
    np.testing.assert_array_equal(np.load("c.tuned.npy"), tuned)
    out = piped(
        "tune - --labels y.npy --cosine c.npy --strength 2 -o -", Path("q.npy").read_bytes()
    )
    np.testing.assert_array_equal(np.load(io.BytesIO(out)), tuned)


def test_a_folder_is_replaced_whole_and_loses_nothing(mep, world, refused):
    save_shards(world)
    mep(f"{SHARDS} -o out")
    shard = Path("out/lang=de/0.parquet")
    before = shard.read_bytes()
    Path("out").chmod(0o750)
    shard.chmod(0o600)
    mep(f"{SHARDS} --strength 1 -o out")
    assert shard.read_bytes() != before
    assert [path.stat().st_mode & 0o777 for path in (Path("out"), shard)] == [0o750, 0o600]
    Path("out/.notes").write_text("mine")
    refused(f"{SHARDS} -o out", "holds .notes")
    refused(f"{SHARDS} -o corpus", "never overwritten")
    refused(f"{SHARDS} -o corpus/tuned", "never overwritten")
    refused(f"{SHARDS} -o .", "another folder")
    refused(SHARDS, "Give -o a folder")
    Path("notes").write_text("mine")
    refused(f"{SHARDS} -o notes/", "is a file")


def test_a_shard_that_cannot_be_written_leaves_no_folder(mep, world, refused):
    Path("parts").mkdir()
    np.save("parts/0", world.corpus[:100])
    np.save("parts/1", np.int32(world.corpus[100:] * 100))
    refused("tune q.npy --labels y.npy --cosine parts -o out", "parts/1.npy", "floats")
    np.save("parts/1", world.corpus[100:])
    Path("c.txt").rename("parts/ids.txt")
    job = "tune q.npy --query-ids q.txt --qrels qrels.tsv --class-ids parts/ids.txt -o out"
    refused(f"{job} --cosine parts", "holds ids.txt", "glob")
    mep(f"{job} --cosine parts/*.npy")
    assert names_in("out") == ["0.npy", "1.npy"]


@pytest.mark.slow
def test_a_signal_leaves_nothing(mep):
    world = World(200_000, asked=5000)
    queries, labels = world.queries(20_000)
    Path("parts").mkdir()
    for name, array in (("parts/0", world.corpus), ("q", queries), ("y", labels)):
        np.save(name, array)
    before = names_in(".")
    with start("tune q.npy --labels y.npy --cosine parts -o out") as process:
        wait_until(lambda: names_in(".") != before)
        process.send_signal(signal.SIGTERM)
    assert process.returncode and names_in(".") == before


def test_refusals(mep, world, refused):
    refused("tune q.npy --labels y.npy", "--dot and --cosine")
    refused("tune q.npy --cosine c.npy", "--qrels and --labels")
    refused("tune q.npy --qrels qrels.tsv --cosine c.npy --query-ids q.txt", "--class-ids")
    np.save("words", np.full(160, "a"))
    refused("tune q.npy --labels words.npy --cosine c.npy", "--class-ids")
    refused("tune q.npy --labels y.npy --cosine -", "reads its corpus twice")
    refused(f"{JOB} -o c.npy", "never overwritten")
    refused(f"{JOB} -o y.npy", "never overwritten")
    refused(f"{JOB} -o lost/t.npy", "Create its folder")
    refused(f"{JOB} -o t.parquet:new", "Drop :NAME")
    refused(f"{JOB} --moved-only -o t.npy", "moved documents are a table")
    np.save("codes", np.int8(world.corpus * 20))
    refused("tune q.npy --labels y.npy --cosine codes.npy --integers values", "int8", "floats")
    np.save("huge", np.float16(np.sign(world.corpus) * 64_000))
    refused("tune q.npy --labels y.npy --dot huge.npy --strength 3", "too large for float16")
    np.savez("layer", weight=world.corpus, bias=np.ones(300))
    refused("tune q.npy --labels y.npy --dot layer.npz", "--no-bias")
    mep("tune q.npy --labels y.npy --dot layer.npz --no-bias")
    mep("fit q.npy --labels y.npy")
    refused("tune q.npy --labels y.npy --cosine q.head.safetensors", "fitted head")
    np.save("none", np.full(160, -1))
    refused("tune q.npy --labels none.npy --cosine c.npy", "no query has a positive")
    np.save("far", np.full(160, 300))
    refused("tune q.npy --labels far.npy --cosine c.npy", "300")
    np.save("q", np.load("q.npy") * (np.arange(160) != 7)[:, None])
    refused(JOB, "row 7 of q.npy", "zero")
    refused("predict q.npy --cosine c.npy", "row 7 is zero")
    refused("predict q.npy", "--dot and --cosine")


def test_a_dry_run_writes_nothing(mep, world):
    save_shards(world)
    before, plan = names_in("."), mep(f"{SHARDS} -o out --dry-run --json").json
    assert plan["output"]["is_folder"] and plan["output"]["columns"] == ["_id", "emb", "text"]
    assert names_in(".") == before
