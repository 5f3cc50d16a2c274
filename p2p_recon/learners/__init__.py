"""What clients learn: prototypes and their heads, and the gradient methods."""
