"""The kinds of task. Each folder has their descriptions, their numpy reference and their CUDA headers."""
