"""What changes while a program runs: scopes, decisions and the ledger."""
