"""Background pushes: what each remote is owed, its thread, and one push."""
