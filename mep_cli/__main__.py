"""Where the `mep` command starts."""

from mep_cli.environment import start_quickly


def main() -> None:
    start_quickly()
    from mep_cli.cli import main

    main.main()


if __name__ == "__main__":
    main()
