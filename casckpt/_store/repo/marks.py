from casckpt._store.repo.side import put_mark as put_mark
