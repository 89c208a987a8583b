"""Forward passes that compute each shared prefix once. They change the speed and no result.

attention.py     a custom attention function for Hugging Face models
tree.py          many sequences as one prefix tree, and a model's pass over it
logprobs.py      log-probabilities from a prefix tree, for the metrics and the losses
decoding.py      incremental decoding, for sampling
cuda_graphs.py   the same on a GPU, replayed from CUDA graphs
memory.py        batch sizes that fit in memory
"""
