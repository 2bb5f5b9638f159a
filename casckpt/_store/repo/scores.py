from casckpt._store.repo.side import copy_scores as copy_scores
