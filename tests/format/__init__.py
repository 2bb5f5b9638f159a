"""What is stored: precisions, tables, and input that is forged."""
