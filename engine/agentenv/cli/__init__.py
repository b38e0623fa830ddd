"""The command-line interface. `commands` defines the `agentenv` group and its subcommands."""
