"""Plain XLA formulations of `block.block_sums` and its gradient that suit a CUDA GPU."""
