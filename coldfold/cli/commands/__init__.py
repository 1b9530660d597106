"""The commands, grouped by subject. `coldfold.cli.main` maps each name to its module."""
