"""Records what a call of the user's code does, and what it reads."""
