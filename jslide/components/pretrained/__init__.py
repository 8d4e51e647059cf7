"""A pretrained transformer: its files, its forward pass, and its fine-tuning."""
