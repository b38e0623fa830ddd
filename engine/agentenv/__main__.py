"""The entry point of `python -m agentenv`."""

from agentenv.cli.commands import main

main(prog_name="agentenv")
