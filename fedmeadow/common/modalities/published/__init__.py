"""What images and texts share of published models: the Hugging Face Hub, and LoRA."""
