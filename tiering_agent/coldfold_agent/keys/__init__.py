"""The repository's keys, and the passphrases that open them."""
