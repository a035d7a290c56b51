"""What the terminal and the reports say of classes and of findings."""
