"""What users are told about a store. Nothing here changes one."""
