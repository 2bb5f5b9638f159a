"""Background uploads: what each destination is owed, its thread, and one push."""
