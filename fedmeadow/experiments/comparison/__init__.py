"""`compare`: which runs it makes, who carries them out, and what it writes of them."""
