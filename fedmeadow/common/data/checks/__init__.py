"""What the pipeline checks in every source, whichever reader has listed it."""
