"""The project around the code: its manual, examples, installation, layers and public names."""
