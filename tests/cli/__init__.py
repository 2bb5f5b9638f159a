"""The command line as a whole. A command's own behaviour is tested with its subject."""
