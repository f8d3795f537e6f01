"""Fine-tunes a ViT on the cues with LoRA, and probes it beside the original."""
