"""Which of a folder's files are data, by its own manifests; and the manifests of its results."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from mep_cli.formats.registry import by_suffix
from mep_cli.jobs.dataset.lakehouses import is_empty_delta, removed_files
from mep_cli.jobs.dataset.record import Record
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note, warning
from mep_cli.storage import listing, paths
from mep_cli.storage.errors import reading
from mep_cli.storage.reader import read_small

CARD = "README.md"
# What lies beside data, and is never data. Other .json files may be JSON Lines.
_PAPERS = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog)(\.(txt|rst))?"
    r"|.*\.(md|py|ipynb|sh|ya?ml|toml|cff|log|html|pdf|png|jpe?g|svg|crc|md5|sha256|lock)"
    r"|(.*\.index|(.*_)?config|meta(data)?|manifest|dataset_(infos?|dict)|croissant)\.json",
    re.IGNORECASE,
)
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError)


@dataclass
class Contents:
    """Names are below `root`."""

    root: str
    shards: list[str]
    manifests: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def read(self, name: str) -> bytes:
        return read_small(os.path.join(self.root, name))

    def pass_over(self, names: set[str], why: str, may_be_data: bool = False) -> None:
        if passed := [name for name in self.shards if name in names]:
            self.shards = [name for name in self.shards if name not in names]
            text = (
                f"{self.root}: {len(passed):,} file(s) {why} were passed over, such as {passed[0]}."
            )
            self.notes.append(warning(text) if may_be_data else Note(text))

    def keep_listed(self, manifest: str, listed: list[str], among: set[str]) -> None:
        """Of the files `among`. Paths in a manifest start from its own folder."""
        wanted = {os.path.join(os.path.dirname(manifest), name) for name in listed}
        if lost := sorted(wanted - set(self.shards)):
            raise MepError(
                f"{os.path.join(self.root, lost[0])}: is listed in {manifest}, but missing. Put it "
                "back, or name the files that are there with a glob."
            )
        self.pass_over(among - wanted, f"that {manifest} does not list")


def _follow_saved_datasets(contents: Contents, names: list[str]) -> None:
    """The folders of Hugging Face's save_to_disk, where caches may lie among the shards."""
    for state in (name for name in names if os.path.basename(name) == "state.json"):
        folder = os.path.dirname(state)
        if (info := os.path.join(folder, "dataset_info.json")) in names:
            contents.shards.remove(state)
            with reading(os.path.join(contents.root, state), *_DAMAGE):
                listed = [
                    file["filename"] for file in json.loads(contents.read(state))["_data_files"]
                ]
            beside = {name for name in contents.shards if os.path.dirname(name) == folder}
            contents.keep_listed(state, listed, beside)
            contents.manifests += [state, info]
    contents.manifests += [name for name in names if os.path.basename(name) == "dataset_dict.json"]


def _follow_indexes(contents: Contents, names: list[str]) -> None:
    for index in (name for name in names if name.endswith(".safetensors.index.json")):
        with reading(os.path.join(contents.root, index), *_DAMAGE):
            listed = list(json.loads(contents.read(index))["weight_map"].values())
        contents.keep_listed(index, listed, among=set())
        contents.manifests.append(index)


def _card_block(key: str) -> re.Pattern[str]:
    """One top-level key of a dataset card's YAML, with all that is under it."""
    return re.compile(rf"^{key}:.*\n(?:[ \t-](?!--).*\n|\r?\n)*", re.MULTILINE)


def _card_patterns(configs: str) -> Iterator[re.Pattern[str]]:
    """For the files of each config: its globs below its data_dir, or all of that folder."""
    for config in re.split(r"(?m)^(?= ?- )|(?=- +config_name:)", configs)[1:]:
        named = re.search(r"""data_dir: *["']?([^\s"']+)""", config)
        folder = named[1].rstrip("/") + "/" if named else ""
        _, has_files, files = config.partition("data_files:")
        # Any word there may be a glob. One that is none matches no file.
        globs = re.findall(r"""[^\s"',\[]*[*./][^\s"',]*(?<!\])""", files) if has_files else ["**"]
        for pattern in globs:
            text = re.escape(folder + pattern.removeprefix("./"))
            wildcards = {r"\*\*/": "(.+/)?", r"\*\*": ".+", r"\*": "[^/]*", r"\?": "[^/]"}
            for wildcard, meaning in wildcards.items():
                text = text.replace(wildcard, meaning)
            yield re.compile(re.sub(r"\\\[.*?\\\]", "[^/]", text))


def _follow_card(contents: Contents) -> None:
    card = contents.read(CARD).decode(errors="replace")
    if not card.startswith("---"):
        return
    contents.manifests.append(CARD)
    configs = _card_block("configs").search(card)
    patterns = list(_card_patterns(configs[0] if configs else ""))
    unlisted = {name for name in contents.shards if not any(p.fullmatch(name) for p in patterns)}
    if len(unlisted) < len(contents.shards):
        contents.pass_over(unlisted, f"that {CARD} does not list", any(map(by_suffix, unlisted)))


def _check_is_an_empty_table(dataset: str, names: list[str]) -> None:
    """Only its log or its record can tell one from a folder that was named by mistake."""
    if is_empty_delta(listing.root_of(dataset)) or Record(dataset).expects_no_files():
        return
    if not names:
        raise MepError(f"{dataset}: has no files, but for any that start with _ or a dot.")
    raise MepError(
        f"{dataset}: has no file that is part of its data, only such as {names[0]}. If that is "
        "data, name its suffix in a glob."
    )


def contents_of(dataset: str) -> Contents:
    names, root = listing.list_files(dataset), listing.root_of(dataset)
    names_a_suffix = listing.is_glob(dataset) and re.search(r"\.\w+$", dataset)
    papers = {n for n in names if _PAPERS.fullmatch(os.path.basename(n)) and not names_a_suffix}
    contents = Contents(root, [name for name in names if name not in papers])
    removed = removed_files(root, names)
    contents.pass_over(removed, "that are no longer in the Delta Lake table")
    if paths.is_folder(dataset):  # A glob is the user's own list.
        _follow_saved_datasets(contents, names)
        _follow_indexes(contents, names)
        if CARD in names:
            _follow_card(contents)
    if not contents.shards and not removed:
        _check_is_an_empty_table(dataset, names)
    if others := sorted(papers - set(contents.manifests)):
        passed = f"{len(others):,} file(s) that are not named like data were passed over"
        contents.notes.append(Note(f"{root}: {passed}, such as {others[0]}."))
    return contents


def manifests_for_results(
    contents: Contents, options: str, added_names: list[str] | None
) -> Iterator[tuple[str, bytes]]:
    """Each name and its bytes. What they say of the columns' types goes, and is then inferred.

    `added_names` is None if columns were dropped too. Then all are formatted alike.
    """
    for name in contents.manifests:
        data, kind = contents.read(name), os.path.basename(name)
        with reading(os.path.join(contents.root, name), *_DAMAGE):
            if kind == CARD:
                card = data.decode(errors="surrogateescape")
                data = _card_block("dataset_info").sub("", card, 1).encode(errors="surrogateescape")
            elif kind == "dataset_info.json":
                info = {key: value for key, value in json.loads(data).items() if key != "features"}
                data = json.dumps(info, indent=2).encode()
            elif kind == "state.json":
                state = json.loads(
                    data
                )  # With its old fingerprint, caches of the scores would serve.
                state["_fingerprint"] = hashlib.sha256(data + options.encode()).hexdigest()[:16]
                if state.get("_format_columns"):
                    chosen = state["_format_columns"]
                    state["_format_columns"] = None if added_names is None else chosen + added_names
                data = json.dumps(state, indent=2).encode()
        yield name, data
