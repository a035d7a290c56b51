"""Reading labels as classes or as findings. Nothing here needs PyTorch."""
