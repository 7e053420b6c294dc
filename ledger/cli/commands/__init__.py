"""The subcommands, by topic. `nodeledger NAME` is the function `NAME_command`, and is listed in `ledger.cli._TOPICS`.

What only one subcommand of a topic needs is imported inside it, so that the others start no slower.
"""
