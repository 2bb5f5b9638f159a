"""Repos and buckets on the Hugging Face Hub.

huggingface_hub makes the requests (`calls`), but in a helper process (`helper`, `process`). Its calls have no
deadline, and its fork hook takes a lock that a pushing thread may hold, which hangs a forked DataLoader worker.
"""
