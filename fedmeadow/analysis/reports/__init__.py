"""The pages that a run, a comparison, an evaluation and a diagnosis leave."""
