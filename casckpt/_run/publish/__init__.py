"""`Publish`: plain files of a run's newest model, kept up to date by an uploader."""
