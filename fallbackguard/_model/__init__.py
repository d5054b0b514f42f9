"""The vocabulary: ops, calls, failures, options, records and errors."""
