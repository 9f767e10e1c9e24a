"""Shape inference for static and symbolic sizes."""
