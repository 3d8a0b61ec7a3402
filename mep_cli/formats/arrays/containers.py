"""What .npz and safetensors share: arrays that have names."""

from abc import abstractmethod
from collections.abc import Collection

from mep_cli.formats.contents import Content
from mep_cli.formats.interface import Array, File, Layout
from mep_cli.rules.errors import MepError


class Container(File):
    """A file of named arrays."""

    @abstractmethod
    def open_member(self, key: str) -> Array: ...

    def has_rows(self) -> bool:
        return any(0 not in self.open_member(key).shape for key in self.names)

    def select(self, name: str | None, content: Content, taken: Collection[str]) -> Array:
        free = [key for key in self.names if key not in taken]
        if name is None and len(free) > 1:
            raise self.ambiguous(content, free)
        if name is None and not free:
            raise MepError(f"{self.name}: has no array left for the {content}. Give another file.")
        if name is not None and name not in self.names:
            raise MepError(
                f"{self.name}: has no array {name!r}. Use one of:  {self.arguments(self.names)}"
            )
        return self.open_member(free[0] if name is None else name)


def output_members(layout: Layout, format_name: str) -> tuple[list[str], list[str]]:
    """The results' names in a container, and the members of the scores' own that go with them."""
    file = layout.file
    if file.format != format_name:
        return [result.name for result in layout.results], []
    kept = [member for member in file.names if member not in layout.dropped]
    for result in layout.results:
        if not result.replaces and result.name in kept:
            raise MepError(
                f"{file.name}: already has an array {result.name!r}. Give the results a new name, "
                "as in -o FILE:NAME."
            )
    keys = [result.origin.keys[0] if result.replaces else result.name for result in layout.results]
    return keys, [member for member in kept if member not in keys]
