"""Where the `mep` command starts."""

from mep_cli.environment import start_quickly


def main() -> None:
    start_quickly()
    from mep_cli.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
