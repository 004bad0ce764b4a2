"""The sendledger daemon and its command line."""
