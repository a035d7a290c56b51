"""One file a method: its options, its client half and its server half."""
