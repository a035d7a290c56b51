"""The one training loop, the plan that methods give it, and its optimisers."""
