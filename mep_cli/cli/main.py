"""The `mep` command: its subcommands, and how a run ends."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import cache
from types import FrameType
from typing import Annotated, NoReturn

import typer

from mep_cli import __version__
from mep_cli.cli import bench, commands, heads, tune
from mep_cli.cli.flags import flattened
from mep_cli.cli.help import GroupedCommand
from mep_cli.cli.printing import TROUBLE, complain
from mep_cli.environment import share_the_gpu
from mep_cli.files import cleanup
from mep_cli.rules.errors import MepError

_CLOSED_PIPE = 128 + signal.SIGPIPE

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_SUMMARIES: dict[Callable[..., int], str] = {
    commands.project: "Move each row of scores to the nearest that meets a margin.",
    commands.verify: "Check that every row meets a margin, exactly.",
    commands.stats: "Show how far the positives lead, to choose a margin.",
    heads.fit: "Fit a linear head to embeddings and their labels.",
    heads.predict: "Write each embedding's best classes under a head.",
    heads.repair: "Find the nearest head that gets some rows right.",
    tune.tune: "Move a corpus's embeddings so that judged queries find their documents.",
    bench.bench: "Time mep and its rivals on this machine.",
}
for command, summary in _SUMMARIES.items():
    app.command(command.__name__, cls=GroupedCommand, short_help=summary)(flattened(command))


@app.callback(invoke_without_command=True)
def mep(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Margin-Enforcing Projection: move each row of scores to the nearest row in which every
    positive beats every negative by a margin. The positives are the entries that should score
    highest, such as the true class.

    \b
    Example:
      mep project scores.npy --mask mask.npy --margin 0.3

    Exit status: 0 fine, 1 verify found a wrong row, 2 any trouble.
    """
    if version:
        print(f"mep {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(TROUBLE)


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    """Cleans up here, since an exception can be swallowed by whatever code it interrupts."""
    cleanup.undo_all()
    os._exit(128 + number)


@cache
def _command(first_argument: str) -> Callable[..., int | None]:
    """Typer is slow to build a subcommand from its signature, so it gets only one that is named."""
    named = [each for each in app.registered_commands if each.name == first_argument]
    trimmed = copy(app)
    trimmed.registered_commands = named or app.registered_commands
    return typer.main.get_command(trimmed)


def run(arguments: list[str]) -> int:
    """The exit status. Only `verify` may give 1, which Typer would also give for other things."""
    try:
        status = _command("".join(arguments[:1]))(arguments, prog_name="mep", standalone_mode=False)
        sys.stdout.flush()
        return int(status or 0)
    except MepError as error:
        complain(str(error))
    except BrokenPipeError:
        return _CLOSED_PIPE
    except SystemExit as exit_:
        if isinstance(exit_.__context__, BrokenPipeError):
            return _CLOSED_PIPE
        return TROUBLE if exit_.code else 0
    except typer.TyperException as error:
        name = getattr(getattr(error, "ctx", None), "command_path", "mep")
        complain(f"{' '.join(error.format_message().split()).rstrip('.')}. See '{name} --help'.")
    except MemoryError:
        smaller = "Use a smaller --chunk-rows" if arguments[:1] == ["project"] else "Free some"
        complain(f"out of memory. {smaller}, or check that the input is whole.")
    except Exception as error:
        if os.environ.get("MEP_DEBUG"):
            raise
        complain(f"{type(error).__name__}: {error}. Set MEP_DEBUG=1 to see where this arose.")
    return TROUBLE


def main() -> NoReturn:
    share_the_gpu()
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, _stop)
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):
            stream.flush()
    # A normal exit is slow with JAX loaded, and unsafe while a thread waits on a pipe.
    os._exit(status)
