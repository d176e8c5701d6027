"""What the machine has, and how much of it a model gets."""
