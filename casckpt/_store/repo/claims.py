from casckpt._store.repo.side import put_claim as put_claim
