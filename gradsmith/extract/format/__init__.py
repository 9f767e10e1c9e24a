"""The data formats: sample files, programs and jobs. Does not import torch."""
