"""Commands that consist of several runs: compare, diagnose, rank and study."""
