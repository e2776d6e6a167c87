"""Plain XLA formulations of the row statistics and their gradient that suit a CUDA GPU."""
