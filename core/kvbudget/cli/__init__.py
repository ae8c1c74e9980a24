"""The `kvbudget` command. Its interface is the command line; nothing here is public."""
