"""What our Strategies take over from Flower's: their arguments, and their server steps."""
