"""What a model makes of a client's examples, computed once where it is needed again."""
