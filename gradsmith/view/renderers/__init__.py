"""Convert diagrams to text, images and Model Explorer's format."""
