"""The runtime of generated Triton kernels. Only `language` imports Triton eagerly."""
