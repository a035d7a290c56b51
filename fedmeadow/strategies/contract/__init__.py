"""What a method is: `Part`, what its hooks receive, and the rules of composition."""
