"""The pocket model: a small base model with planted habits, its two verifiers, and how they are built."""
