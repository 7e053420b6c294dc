"""One module for each subcommand. It defines `command`."""
