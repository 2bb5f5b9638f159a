"""Trainer, Lightning, torch.distributed.checkpoint and vLLM."""
