"""The command-line interface, with one module per subcommand for its arguments and its output."""
